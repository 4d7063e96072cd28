import json

import numpy as np
import pytest
from helpers import ROOT


def execute_notebook(name, *replacement):
    """Returns the notebook's globals. `replacement` is a line of its code and a cheaper one."""
    cells = json.loads((ROOT / "notebooks" / f"{name}.ipynb").read_text())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    if replacement:
        assert replacement[0] in code
        code = code.replace(*replacement)
    exec(code, namespace := {"__name__": __name__})
    return namespace


def test_exdm_notebook_counts_visits_and_scores_novel_states_higher():
    namespace = execute_notebook("exdm_by_hand", "UPDATES = 20, 100", "UPDATES = 3, 20")
    assert namespace["visits"].sum((2, 3)).tolist() == [[1500, 1500]] * 2
    assert len(np.unique(namespace["coverage"])) == 4
    assert namespace["error"][1] > namespace["error"][0]


def test_gate_notebook_reduces_wall_crossings():
    namespace = execute_notebook("gate_your_planner", "STEPS = 2000", "STEPS = 150")
    assert namespace["gated"] < 0.9 * namespace["ungated"]


@pytest.fixture(scope="module")
def functional_notebook():
    return execute_notebook("functional_equations")


def test_functional_notebook_recovers_expectile_values_and_guided_means(functional_notebook):
    expectile_value = 0.5 * 0.8616  # The 0.9-expectile of N(0, 0.5²).
    expected_values = [1.9 * expectile_value, expectile_value]
    np.testing.assert_allclose(functional_notebook["values"], expected_values, atol=0.05)
    np.testing.assert_allclose(functional_notebook["policy_means"], [0.5, -0.5], atol=0.15)


def test_functional_notebook_recovers_step_counts(functional_notebook):
    np.testing.assert_allclose(functional_notebook["step_distances"], np.arange(16), atol=0.75)
