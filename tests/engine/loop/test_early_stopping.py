"""`--patience` ends a run, also across a resume."""

from support.projects import TINY, assert_same_run, meta, rows


def test_patience_is_remembered_across_a_resume(train, resume, run, tmp_path):
    still = ["--optimizer.lr", 1e-30, "--batch_norm", "frozen"]
    flags = [*TINY, *still, "--steps", 50, "--eval_every", 2, "--patience", 3]
    assert "Stopped early" in train(tmp_path / "unbroken", *flags, ranks=2).expect().output
    assert [row["step"] for row in rows(tmp_path / "unbroken")] == [2, 4, 6, 8]
    train(run, *flags, "--stop_at", 5, ranks=2).expect()
    resume(run, ranks=2).expect()
    assert_same_run(run, tmp_path / "unbroken")
    assert "To train further, raise --patience" in resume(run).expect().output
    resume(run, "--patience", 4).expect()
    assert meta(run)["step"] == 10
