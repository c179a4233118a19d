"""What a run shows in TensorBoard."""

from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

from support.projects import EVERYTHING


def test_tensorboard_has_curves_pictures_and_settings(train, run):
    train(run, *EVERYTHING, "--seed", 7).expect()
    events = EventAccumulator(str(run / "tensorboard"))
    events.Reload()
    assert set(events.PluginTagToContent("images")) == {"augmented_images", "confusion"}
    assert {"train/loss", "val/top1"} <= set(events.PluginTagToContent("scalars"))
    assert b"seed: 7" in events.Tensors("settings/text_summary")[0].tensor_proto.string_val[0]
    (content,) = events.PluginTagToContent("hparams").values()
    assert parse_session_start_info_plugin_data(content).hparams["seed"].number_value == 7
