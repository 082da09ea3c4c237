import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from packtrain_sql.arrow.scalars import to_arrow_array

VALUE_STRATEGIES = [st.integers(-(2**63), 2**63 - 1), st.floats(allow_nan=False), st.text("a\0é😀")]


@settings(derandomize=True, deadline=None)
@given(
    st.one_of(
        *map(st.lists, VALUE_STRATEGIES),
        *(st.lists(strategy | st.none()) for strategy in VALUE_STRATEGIES),
    )
)
def test_array_builder_matches_pyarrow(values):
    assert to_arrow_array(values).equals(pa.array(values))
