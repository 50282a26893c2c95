"""The most that a model may ask for. docs/limits.md states these, and a test holds it to them."""

LAYERS = 10_000
MEMBERS = 1 << 20  # of an ensemble
WIDTH = 1 << 24  # of x, a state, or an axis of a parameter
AXES = 8  # of a parameter, a state or a given value
VALUE_AXES = 24  # of a value in a step
PLACES = 1 << 24  # that an index counts, since it is a float32
GIVEN = 62  # values
OPERATIONS = 10_000  # in a step's trace
CALLS = 50_000  # of NumPy's functions in a step, of which many may leave nothing in the trace
ARRAYS = 200_000  # named parameters in all layers and directions
GPU_OPERATIONS = 2_000  # in a step that is compiled for the GPU. NVRTC takes minutes for more
