from htrkit.evaluation.page_variation import estimate_cer
from htrkit.evaluation.predictions import Predictions


def estimate_interval(page_count, edit_count=2):
    pages = [f"p{index % page_count}" for index in range(40)]
    return estimate_cer(Predictions(pages, pages, ["a" * 20] * 40, ["a" * (20 - edit_count)] * 40))[1]


def test_uniform_lines_on_few_pages_do_not_give_a_narrow_interval():
    (one_page_lower, one_page_upper), (four_page_lower, four_page_upper) = estimate_interval(1), estimate_interval(4)
    assert one_page_lower < four_page_lower < 8 < 12 < four_page_upper < one_page_upper
    assert estimate_interval(1, edit_count=0)[1] > 0
