from htrkit.inference.active_learning import select_lines_to_check
from htrkit.models.ctc_head import LinePrediction


def test_lines_to_check_exclude_fragments_even_if_most_lines_are_fragments():
    predictions = [LinePrediction("a" * 40, 0.99), LinePrediction("a" * 30, 0.9), *[LinePrediction("12", 0.01)] * 9]
    assert select_lines_to_check(predictions, 5).tolist() == [1, 0]
