import math

import pytest

from fracconv import ConvergenceSchedule


def test_the_worked_example():
    schedule = ConvergenceSchedule()
    assert [schedule.step(ap) for ap in (0.10, 0.20, 0.30, 0.303, 0.29, 0.29)] == [
        10,
        12,
        14,
        13,
        11,
        10,
    ]


@pytest.mark.parametrize(("score", "m"), [(0.299, 18), (0.3, 19), (0.305, 19), (0.3051, 22)])
def test_both_equalities_fall_in_the_middle_case(score, m):
    schedule = ConvergenceSchedule(initial=20)
    schedule.step(0.3)
    assert schedule.step(score) == m


def test_m_stays_within_its_bounds():
    schedule = ConvergenceSchedule(initial=11, low=10, high=12)
    assert [schedule.step(ap) for ap in (0.1, 0.2, 0.3, 0.2, 0.1)] == [11, 12, 12, 10, 10]


def test_a_skipped_evaluation_changes_nothing():
    schedule = ConvergenceSchedule()
    assert [schedule.step(ap) for ap in (None, 0.1, math.nan, None, 0.2)] == [10, 10, 10, 10, 12]


def test_it_resumes_from_its_state():
    first, second = ConvergenceSchedule(20, 5, 21, 0.1), ConvergenceSchedule()
    first.step(0.5)
    second.load_state_dict(first.state_dict())
    assert [second.step(ap) for ap in (0.55, 0.7, 0.9)] == [19, 21, 21]


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"ap50 must be a fraction from 0 to 1, got 93\.2"):
        ConvergenceSchedule().step(93.2)
    with pytest.raises(ValueError, match="high=65"):
        ConvergenceSchedule(high=65)
    with pytest.raises(ValueError, match="initial=5"):
        ConvergenceSchedule(initial=5)
