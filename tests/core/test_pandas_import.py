import subprocess
import sys

PROGRAM = """
import sys
import pyarrow
from headrace.core.pandas_import import hide_pandas_from_arrow, show_pandas_to_arrow

hide_pandas_from_arrow()
pyarrow.array(["a"]), pyarrow.array([1]).to_numpy()
assert "pandas" not in sys.modules

show_pandas_to_arrow()
import pandas
assert pyarrow.array(pandas.Series([1.0, None])).null_count == 1
"""


def test_arrow_does_without_pandas_until_a_users_code_may_need_it():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
