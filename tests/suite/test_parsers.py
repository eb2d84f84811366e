"""Properties of templates, scripts and patterns."""

import os
import subprocess

from hypothesis import given, settings, strategies as st
from support.scripts import NASTY, filled

from covey.model.command import shell_argv
from covey.model.ids import PatternIndex, entry_matcher
from covey.suite.place import Place
from covey.suite.template import PlaceholderScope

values = st.sampled_from(NASTY) | st.text("ab '\"\\$`(){}#;\n*=-/.", max_size=6)

READINGS = {"{v}": None, "{{v}}": "{v}", "${v}": "${v}", "{}": "{}", "{print $1}": "{print $1}", "{1}": "{1}"}
READINGS |= {text: text for text in ("a", " ", "é", "\n", "{ ", " }", "$ ", "\\")}


@given(st.lists(st.sampled_from([*READINGS])), values)
def test_a_template_is_the_sum_of_its_parts_and_no_value_is_read_again(parts, value):
    text = PlaceholderScope(["v"]).template("".join(parts), Place()).join(lambda _: [os.fsencode(value)])
    assert text == os.fsencode("".join(value if part == "{v}" else READINGS[part] for part in parts))


def _nested(inner):
    """Each script prints something that begins with < and ends with >, so that no substitution trims it."""
    forms = ['printf %s "$({})"', 'x=$({}); printf %s "$x"', "f() {{ {}; }}; f y", "({})", "case a in a) {};; esac"]
    forms += ['printf %s "${{unset:-$({})}}"', ": '\"#(' \"')\"; {}", "set -- y; {}", ": $((1 << 1)); {}"]
    return st.builds(lambda form, script: form.format(script.join("  ")), st.sampled_from(forms), inner)


LEAVES = ["printf '<%s>' {v}", "printf %s '<{v}>'", 'printf %s "<{v}>"', "printf %s \"<\"{v}'>'"]


@settings(max_examples=300)
@given(st.recursive(st.sampled_from(LEAVES), _nested, max_leaves=6), values)
def test_a_value_stays_text_at_any_depth_of_a_script(script, value):
    assert subprocess.check_output(shell_argv(filled(script, value)), cwd="/") == os.fsencode(f"<{value}>")


@given(
    st.lists(st.lists(st.sampled_from([*"ab[]*?", "%2A"]), max_size=9).map("".join), min_size=17, max_size=25),
    st.data(),
)
def test_the_index_finds_the_patterns_that_trying_each_would(patterns, data):
    filler = data.draw(st.text("ab]", max_size=2))
    for id in [pattern.replace("*", filler).replace("?", "b").replace("%2A", "*") for pattern in patterns[:3]]:
        matching = [number for number, pattern in enumerate(patterns) if entry_matcher(pattern)(id)]
        assert matching
        assert sorted(PatternIndex(patterns).matching(id)) == matching
