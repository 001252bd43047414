//! `tarpit demo`

use super::experiment::Options;
use super::{Exit, experiment, print};
use crate::experiment::Plan;

const EXPERIMENT: &str = include_str!("../../examples/experiments/demo.yaml");

const BEFORE: &str = "\
Three services on loopback, each with a pool of threads:

    /checkout --> shop --> orders --> payments   (payments will hang)
    /browse   --> shop                           (needs neither of them)

First with no timer. Then the same again, with a 200 ms timer on the call to payments.

";

const AFTER: &str = "
Without a timer, calls to the hung service took every thread in orders, and then in shop. So /browse,
two hops away and healthy, collapsed too. With the timer, checkout failed quickly and nothing else did.

To do this to your own service, point it at port 8081 in place of one of its dependencies, and run:

    tarpit run --listen 8081 --upstream DEPENDENCY:PORT --rule 'hang: request'

Call a route that does not need that dependency, and watch http://127.0.0.1:8474/. Then add
--guard 'timeout: 200ms' to try the cure. `tarpit demo --html report.html` shows this run as charts.
";

pub async fn demo(options: Options) -> Exit {
    print(BEFORE)?;
    let status = experiment::run(Plan::read("demo.yaml", EXPERIMENT.as_bytes())?, &[], options).await?;
    // The story is told only if the run bore it out.
    print(if status == 0 { AFTER } else { "" })?;
    Ok(status)
}
