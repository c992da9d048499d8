"""A quick part of `python -m benchmarks.zoo`."""

import pytest

from benchmarks import zoo


@pytest.mark.parametrize(
    ("name", "attention", "grouped_conv"),
    [
        ("bloom", 2, 0),
        ("mixtral", 2, 0),
        ("whisper", 6, 0),
        ("wav2vec2", 2, 1),
        ("pvt_v2_b0", 8, 8),
    ],
)
def test_every_site_is_taken(name, attention, grouped_conv):
    coverage = zoo.survey(name)
    assert (
        coverage.sites == coverage.taken == {"attention": attention, "grouped_conv": grouped_conv}
    )
