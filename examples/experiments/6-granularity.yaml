# A portal needs a profile and a history from a back end that is 50 ms away in each direction.
# The four ways of asking trade round trips, held workers and messages against each other.
name: Fine and coarse calls
seed: 6
services:
  portal:
    workers: 10
    routes:
      /home: [{ call: accounts/profile }, { call: accounts/history }]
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
  visitors: { to: portal/home, users: 40 }
phases:
  - { name: warm-up, for: 2s }
  - { name: settled, for: 4s }
variants:
  two fine calls: {}
  one coarse call:
    services: { portal: { routes: { /home: [{ call: accounts/both }] } } }
  async with two replies:
    services: { portal: { routes: { /home: [{ async: { to: accounts/each, handling: 20ms } }] } } }
  async with one reply:
    services: { portal: { routes: { /home: [{ async: { to: accounts/both, handling: 20ms } }] } } }
expect:
  - { variant: two fine calls, phase: settled, throughput: "< 48/s" }
  - { variant: one coarse call, phase: settled, throughput: ["> 55/s", "< 80/s"] }
  - { variant: async with two replies, phase: settled, throughput: "> 120/s" }
  - { variant: async with one reply, phase: settled, throughput: "> 180/s" }
