"""The warning about a set-up that would keep an old version of the project."""

import pytest

import covey
from covey.model.request import Selection
from covey.suite.plan import Plan


def warnings_for(folder, run, **fields):
    suite = covey.Suite(folder).setup("env", run=run, **fields).task("t", run="ls {setup.env}")
    return Plan(suite, Selection(), {}).warnings()


@pytest.mark.parametrize(
    "run",
    [
        "python3 -m venv {setup.env}\n{setup.env}/bin/pip install .",
        "pip install --target {setup.env} '.[test]' pytest",
        ["pip", "install", "--target", "{setup.env}", "{root}"],
        "cargo install --root {setup.env} --path . && true",
        "./configure --prefix={setup.env} && make -j4 install",
    ],
)
def test_a_set_up_that_installs_the_project_must_name_its_sources(tmp_path, run):
    (tmp_path / "src").mkdir()
    (warning,) = warnings_for(tmp_path, run)
    assert warning.startswith("[setup.env] seems to install the project")
    assert warnings_for(tmp_path, run, inputs="src") == []


@pytest.mark.parametrize(
    "run",
    ["pip install -r ./requirements.txt", "pip install -e .", "uv sync --no-install-project", "pip install x; ls ."],
)
def test_other_set_ups_get_no_warning(tmp_path, run):
    assert warnings_for(tmp_path, run) == []
