import pytest

from sharpserve.evaluation.config import CalibrateConfig, EvalConfig

COMMON_FLAGS = "out seed max_tokens repetition_penalty judge_url judge_model judge_api_key data methods limit"


@pytest.mark.parametrize(
    ("config_class", "flags"),
    [
        (EvalConfig, "timed detectors"),
        (
            CalibrateConfig,
            "metric check check_limit iti_data iti_limit detector_data detector_limit target_error",
        ),
    ],
)
def test_the_released_flags_exist(config_class, flags):
    assert config_class.model_fields.keys() >= {*COMMON_FLAGS.split(), *flags.split()}
