//! The report for CI: a test case for each expectation in each variant, and one for the run itself.

use quick_junit::{NonSuccessKind, SerializeError, TestCase, TestCaseStatus, TestSuite};

use super::{Report, Status};

pub fn junit(report: &Report) -> Result<String, SerializeError> {
    let case = |class: &str, name: &str, status: Status, message: &str| {
        let mut result = match status {
            Status::Passed => TestCaseStatus::success(),
            Status::Failed => TestCaseStatus::non_success(NonSuccessKind::Failure),
            Status::Invalid => TestCaseStatus::non_success(NonSuccessKind::Error),
        };
        // GitLab shows only the element's body, and other tools only its `message`.
        result.set_message(message).set_description(format!("{name}: {message}"));
        let mut case = TestCase::new(name, result);
        case.set_classname(class);
        case
    };
    let mut suite = TestSuite::new(&report.name);
    for check in &report.checks {
        suite.add_test_case(case(
            &check.variant,
            &check.expected,
            check.status,
            &format!("measured {}", check.measured),
        ));
    }
    let status = if report.problems.is_empty() && !report.was_cut_short { Status::Passed } else { report.status };
    suite.add_test_case(case(
        "experiment",
        "ran to its end, and validly",
        status,
        &[&report.problems[..], &report.verdict].concat().join("\n"),
    ));
    let findings = report.variants.iter().map(|variant| super::findings(&variant.name, &variant.findings));
    suite.set_system_out(findings.collect::<String>());
    let mut whole = quick_junit::Report::new("tarpit");
    whole.add_test_suite(suite);
    whole.to_string()
}
