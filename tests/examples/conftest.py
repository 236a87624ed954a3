import sys
from pathlib import Path

# As when an example runs as a script.
sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
