"""Every causal model type of transformers that is not listed runs rightly, or is refused with its cause."""

import pytest

from bench import sweep
from kvboost_triton.hf import model_types

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.* is not a tested architecture")]
UNLISTED = sorted(set(sweep.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) - model_types.TESTED - model_types.SWEPT)


def test_no_unlisted_type_is_wrong_or_ends_in_a_raw_error():
    rows = [sweep.examine(kind) for kind in UNLISTED if kind != "blt"]  # whose tables of hashes do not shrink
    assert [row for row in rows if row["outcome"] in ("wrong", "failed") or "a dry run" in row["cause"]] == []
    assert sum(row["outcome"] == "refused" for row in rows) > 40
