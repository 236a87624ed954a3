import jax
import pytest

# These hold what depends on the order and fusing of arithmetic.
FULLY_OPTIMISED = ("test_accuracy", "test_properties")


@pytest.fixture(autouse=True, scope="module")
def skip_code_optimisation(request):
    """Compiling is nearly all that these tests cost, and on a CPU this takes 40% off it."""
    flag = "jax_disable_most_optimizations"
    before = jax.config.read(flag)
    if jax.default_backend() == "cpu" and request.path.stem not in FULLY_OPTIMISED:
        jax.config.update(flag, True)
    yield
    jax.config.update(flag, before)
