# A portal needs a profile and a history from a back end that is 50 ms away in each direction.
# Each reply takes 20 ms to handle. A page holds one of the 10 workers for 280 ms with two fine calls, 160 ms with a
# coarse one, 40 ms with two asynchronous replies and 20 ms with one.
name: Fine and coarse calls
seed: 6
services:
  portal:
    workers: 10
    queue: 30
    routes:
      /home:
        - call: { to: accounts/profile, handling: 20ms }
        - call: { to: accounts/history, handling: 20ms }
  accounts:
    routes:
      /profile: [{ work: 20ms }]
      /history: [{ work: 20ms }]
      /both: [{ work: 40ms }]
      /each: [{ work: 20ms }, { reply: 1KiB }, { work: 20ms }, { reply: 1KiB }]
    rules:
      - { name: there, delay: 50ms }
      - { name: back, delay: { by: 50ms, at: response } }
load:
  visitors: { to: portal/home, rate: 400/s }
phases:
  - { name: warm-up, for: 2s }
  - { name: settled, for: 4s }
variants:
  two fine calls: {}
  one coarse call:
    services: { portal: { routes: { /home: [{ call: { to: accounts/both, handling: 20ms } }] } } }
  async with two replies:
    services: { portal: { routes: { /home: [{ async: { to: accounts/each, handling: 20ms } }] } } }
  async with one reply:
    services: { portal: { routes: { /home: [{ async: { to: accounts/both, handling: 20ms } }] } } }
expect:
  - { variant: two fine calls, phase: settled, goodput: "< 45/s" }
  - { variant: one coarse call, phase: settled, goodput: ["> 45/s", "< 80/s"] }
  - { variant: async with two replies, phase: settled, goodput: ["> 100/s", "< 270/s"] }
  - { variant: async with one reply, phase: settled, goodput: "> 270/s" }
