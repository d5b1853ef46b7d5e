from dataclasses import fields
from inspect import signature
from typing import get_type_hints

from htrkit.cli.finetune import finetune
from htrkit.tasks.options import TrainingKeywords, TrainingOptions


def test_keyword_types_match_the_dataclass_fields():
    assert get_type_hints(TrainingKeywords) == get_type_hints(TrainingOptions)


def test_cli_signature_has_every_field_with_its_default():
    parameters = signature(finetune).parameters
    expected_defaults = {field.name: field.default for field in fields(TrainingOptions)}
    assert {name: parameters[name].default for name in expected_defaults} == expected_defaults
