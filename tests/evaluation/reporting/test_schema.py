from sharpserve.evaluation.reporting.schema import Report


def test_the_json_has_the_released_keys_and_literal_values():
    schema = Report.model_json_schema()
    objects = [definition["properties"] for definition in (schema, *schema["$defs"].values())]
    assert sorted(map(" ".join, objects)) == [
        "command model fingerprint setup sections detection grounding conclusions",
        "data answers right calibrated notes detectors",
        "data answers sources calibrated span_threshold answer_threshold notes results worst_answers",
        "data task questions metrics max_tokens repetition_penalty notes methods",
        "difference verdict fixed broken",
        "line question score supported spans",
        "mean low high",
        "name auroc wrong_removed calibration_error risks",
        "name count unsupported auroc f1 calibration_error",
        "name settings metrics mean_tokens seconds_per_question changes",
        "outcome question expected plain answer",
        "score versus_plain",
        "text score supported",
        "value low high",
    ]
    assert sorted(field["enum"] for fields in objects for field in fields.values() if "enum" in field) == [
        ["better", "worse", "unclear"],
        ["eval", "calibrate"],
        ["fixed", "broken", "same grade"],
    ]
