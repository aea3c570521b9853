"""Logs without a progress bar, of runs too long to train here. A line gets its true step, or none."""

import itertools

from ckpt_doctor.loaders.trainer.log import LogEntry, TrainingLog
from ckpt_doctor.repairs.cures.trainer_state.log_steps import KnownRun, assign_steps


def loss_at(step):
    return round(1 + (step * 7919 % 1009) / 100, 4)


def lines(steps, per_epoch, quoted=False):
    def printed(epoch):
        return float(f"{epoch:.4g}") if quoted else round(epoch, 2)

    return [LogEntry({"loss": loss_at(step), "epoch": printed(step / per_epoch)}, quoted) for step in steps]


def placed_steps(entries, run, crashed=True):
    history = assign_steps(TrainingLog("log", entries, crashed), run).history
    assert [entry["loss"] for entry in history] == [loss_at(entry["step"]) for entry in history]
    return [entry["step"] for entry in history]


def test_a_log_that_ends_in_the_crash_is_placed_wherever_it_begins():
    runs = itertools.product([1, 5, 10, 50], [20, 333, 20_000], [100, 200, 400], [False, True], [0, 0.3, 0.6, 0.999])
    for interval, per_epoch, step, quoted, share_lost in runs:
        steps, previous = list(range(interval, step + 1, interval)), step - 100
        kept = steps[int(share_lost * len(steps)) :]
        run = KnownRun(step, interval, resume_steps=[previous], losses={s: loss_at(s) for s in steps if s <= previous})
        run.epochs_per_step = 1 / per_epoch if previous else None

        assert placed_steps(lines(kept, per_epoch, quoted), run) == kept


def test_a_resumed_attempt_replaces_what_the_first_had_logged_after_its_checkpoint():
    entries = lines([*range(10, 180, 10), *range(110, 230, 10)], per_epoch=70)

    assert placed_steps(entries, KnownRun(200, 10, resume_steps=[100]), crashed=False) == list(range(10, 230, 10))


def test_lines_that_fit_several_places_are_left_out():
    entries = lines(range(30, 60, 10), per_epoch=100_000)

    assert placed_steps(entries, KnownRun(200, 10, resume_steps=[100]), crashed=False) == []


def test_a_run_that_logs_each_epoch_is_placed_by_its_last():
    assert placed_steps(lines([37, 74, 111], per_epoch=37), KnownRun(111)) == [37, 74, 111]
