# 100 workers call a 1 s service that never answers 1% of calls. With a timer of T, a call takes 0.99 x 1 s + 0.01 x T
# on average: 1.59 s for 60 s, which allows 63 calls/s, and 1.19 s for 20 s, which allows 84.
# Time runs ten times faster here, so expect a tenth of those means and ten times those rates, within 5%.
name: The queueing model for invocation timers
seed: 1
services:
  partner:
    routes:
      /quote: [{ work: 100ms }]
    rules: [{ name: unanswered, every: 100, hang: request }]
load:
  workers: { to: partner/quote, users: 100 }
phases:
  - { name: warm-up, for: 12s }
  - { name: settled, for: 24s }
variants:
  60s timer: { guards: { partner: [{ timeout: 6s }] } }
  20s timer: { guards: { partner: [{ timeout: 2s }] } }
expect:
  - { variant: 60s timer, phase: settled, mean: ["> 151.1ms", "< 166.9ms"], throughput: ["> 599/s", "< 661/s"] }
  - { variant: 20s timer, phase: settled, mean: ["> 113.1ms", "< 124.9ms"], throughput: ["> 798/s", "< 882/s"] }
