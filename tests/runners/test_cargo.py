"""Cargo's tests."""

import subprocess

import pytest
from support import missing, require
from support.runners import entry, verdicts, write_files

from covey.runners.cargo import CargoRunner

pytestmark = pytest.mark.slow

CRATE = {
    "Cargo.toml": """
        [package]
        name = "calc"
        version = "0.1.0"
        edition = "2021"
        [[test]]
        name = "plain"
        harness = false
        """,
    "src/lib.rs": """
        /// ```
        /// assert_eq!(calc::two(), 2);
        /// ```
        /// ```
        /// assert_eq!(calc::two(), 3);
        /// ```
        /// ```ignore
        /// nonsense
        /// ```
        /// ```compile_fail
        /// nonsense
        /// ```
        pub fn two() -> i32 { 2 }
        #[cfg(test)]
        mod tests {
            #[test] fn a_passes() { print!("mine"); }
            #[test] fn b_has_cargos_variables() { assert_eq!(std::env::var("CARGO_PKG_NAME").unwrap(), "calc"); }
            #[test] fn c_fails() { assert_eq!(1, 2); }
            #[test] fn d_aborts() { println!("ok"); std::process::abort(); }
            #[test] fn e_exits() { std::process::exit(0); }
            #[test] #[ignore] fn f_ignored() { panic!(); }
            #[test] #[should_panic] fn g_panics() { panic!(); }
            #[test] #[should_panic] fn h_does_not_panic() {}
            #[test] fn i_passes() {}
        }
        """,
    "tests/outer.rs": '#[test] fn reads() { assert!(std::path::Path::new("Cargo.toml").exists()); }',
    "tests/plain.rs": "fn main() { std::process::exit(3); }",
}


@pytest.fixture
def crate(project):
    require("cargo")
    write_files(project, CRATE)
    return project


def test_unit_integration_and_doc_tests_have_their_verdicts(crate):
    outcome = crate.run("--tests", "cargo", "-j1", "--", "-q")
    assert verdicts(outcome) == {
        "tests::a_passes": "pass",
        "tests::b_has_cargos_variables": "pass",
        "tests::c_fails": "fail",
        "tests::d_aborts": "fail",
        "tests::e_exits": "fail",
        "tests::f_ignored": "skip",
        "tests::g_panics": "pass",
        "tests::h_does_not_panic": "fail",
        "tests::i_passes": "pass",
        "reads": "pass",
        "plain": "fail",
        "src/lib.rs - two (line 1)": "pass",
        "src/lib.rs - two (line 4)": "fail",
        "src/lib.rs - two (line 7)": "skip",
        "src/lib.rs - two (line 10)": "pass",
    }
    assert "left" in entry(outcome, "tests::c_fails")["reason"]
    assert crate.stdout("tests::a_passes") == b"mine"


def test_args_choose_targets_and_ignored_tests(crate):
    assert verdicts(crate.run("--tests", "cargo", "--", "--lib", "--", "--ignored")) == {"tests::f_ignored": "fail"}


def test_a_failed_build_is_an_error(crate):
    crate.write("src/lib.rs", "nonsense")
    assert crate.run("--tests", "cargo").only["verdict"] == "error"


def test_merged_doctests_have_their_verdicts(project):
    require("cargo")
    project.write("Cargo.toml", '[package]\nname = "new"\nversion = "0.1.0"\nedition = "2024"')
    project.write(
        "src/lib.rs",
        "".join(f"/// ```\n/// assert!({ok});\n/// ```\npub fn is_{ok}() {{}}\n" for ok in ("true", "false")),
    )
    if subprocess.run(["cargo", "verify-project"], capture_output=True).returncode:
        missing("cargo 1.85 or later")
    assert verdicts(project.run("--tests", "cargo")) == {
        "src/lib.rs - is_true (line 1)": "pass",
        "src/lib.rs - is_false (line 5)": "fail",
    }


@pytest.mark.parametrize(
    ("part", "verdict"),
    [(b"ok, step 1 FAILED\n", "fail"), (b"ignored, it is not ok\n", "skip"), (b"a, b ok\n", "pass")],
)
def test_what_a_test_prints_is_not_taken_for_its_outcome(part, verdict):
    assert CargoRunner.outcome_in(None, "name", part).verdict == verdict
