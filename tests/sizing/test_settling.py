from gpucal_flow.model.recording import Driver, Recording
from gpucal_flow.model.training import Inference, Rank, Training
from gpucal_flow.sizing.estimate.settling import Settling


def settles_at(steps, peak_mib, slowest=None, driver="ready"):
    """The second at which a job is called calibrated, given its steps and its peak as functions of the time."""
    settling = Settling(20)
    for t in range(300):
        ranks = [Rank(rank=0, count=steps(t)), Rank(rank=1, count=(slowest or steps)(t))]
        training = Training(count=steps(t), p50_s=0.1, peak_allocated_mib=peak_mib(t), ranks=ranks)
        if settling.missing(Recording(duration_s=t, interval_s=1, driver=Driver(driver), training=training)) is None:
            return t
    return None


def test_a_steady_job_settles_as_soon_as_it_has_made_its_steps():
    assert settles_at(lambda t: 2 * t, lambda t: 9000) == 10


def test_a_loaded_but_idle_job_never_settles():
    assert settles_at(lambda t: 0, lambda t: 9000) is None


def test_a_long_wait_for_the_first_step_counts_for_nothing():
    assert settles_at(lambda t: max(t - 100, 0) * 50, lambda t: 9000) == 104


def test_a_job_that_stops_stepping_gains_nothing_by_waiting():
    assert settles_at(lambda t: min(t, 1) * 50, lambda t: 9000) is None


def test_a_peak_that_rose_must_then_hold_for_as_many_steps_again():
    assert settles_at(lambda t: 2 * t, lambda t: 1000 * min(t + 1, 31)) == 60


def test_a_validation_before_the_first_step_does_not_calibrate_a_training():
    def missing(**seen):
        training = Training(kind="inference", count=500, p50_s=0.1, inference=Inference(**seen))
        recording = Recording(duration_s=60, driver=Driver("ready"), training=training)
        return Settling(20).missing(recording, has_ended=True)

    assert missing().startswith("no optimizer step")
    assert missing(has_marked_steps=True) is None


def test_a_leak_does_not_settle():
    assert settles_at(lambda t: 2 * t, lambda t: 9000 + 20 * t) is None


def test_every_rank_must_have_made_its_steps():
    assert settles_at(lambda t: 2 * t, lambda t: 9000, slowest=lambda t: min(t, 3)) is None


def test_it_waits_for_a_slow_driver():
    assert settles_at(lambda t: 2 * t, lambda t: None, driver="starting") is None
