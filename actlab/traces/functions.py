"""What PyTorch's functions do, by their names. A model's own classes and attributes are never consulted."""

from enum import Enum, auto
from functools import cache
from typing import Any


class Role(Enum):
    INPUT = auto()  # a float input, or floats made from whole numbers
    EMBEDDING = auto()
    WEIGHT = auto()  # a product with a matrix or kernel of parameters
    RECURRENT = auto()
    NORM = auto()
    AFFINE = auto()  # a scale or shift for each feature
    ELEMENTWISE = auto()  # a step of one function of one signal
    SOFTMAX = auto()
    ATTENTION = auto()
    MIX = auto()  # a matrix product of two signals
    SUM = auto()
    PRODUCT = auto()
    CONCATENATION = auto()
    MOVE = auto()  # the same values, or some of them
    LOSS = auto()
    OTHER = auto()


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ACTIVATIONS = _names(
    "relu relu6 leaky_relu prelu rrelu elu selu celu gelu silu mish sigmoid tanh softplus softsign hardtanh "
    "hardsigmoid hardswish log_sigmoid logsigmoid tanhshrink softshrink hardshrink threshold erf sin"
)
PIECEWISE_LINEAR = _names("relu relu6 leaky_relu prelu rrelu hardtanh hardsigmoid threshold")
CURVES = _names(
    "pow rpow exp expm1 log log1p abs clamp clip clamp_min clamp_max where maximum minimum sqrt rsqrt square cos atan "
    "reciprocal sign gt lt ge le"
)
DIFFERENCES = _names("sub rsub subtract")
SUMS = DIFFERENCES | {"add", "radd"}
QUOTIENTS = _names("div truediv rtruediv rdiv divide true_divide")
PRODUCTS = QUOTIENTS | _names("mul rmul multiply")
STEPPED = _names("round floor ceil trunc sign sgn heaviside floor_divide floordiv")  # their slope is zero
SINGULAR = _names("log log1p log2 log10 sqrt rsqrt acos asin atanh div truediv rdiv rtruediv reciprocal")
ELEMENTWISE = ACTIVATIONS | CURVES | SUMS | PRODUCTS | {"neg"}

CASTS = _names("to type type_as float double half bfloat16 contiguous clone cpu cuda")
PERMUTATIONS = _names("transpose permute t T mT movedim moveaxis swapaxes swapdims")
DROPOUTS = _names("dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout")
RESHAPES = _names("view view_as reshape reshape_as flatten unflatten squeeze unsqueeze expand expand_as")
PARTS = _names("getitem chunk split split_with_sizes tensor_split unbind select narrow")
DETACHING = _names("detach data")
MOVES = CASTS | PERMUTATIONS | DROPOUTS | RESHAPES | PARTS | DETACHING | _names("roll repeat repeat_interleave")

CONVOLUTIONS = _names("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
MATRIX_PRODUCTS = _names("linear matmul rmatmul mm bmm addmm baddbmm einsum bilinear tensordot grouped_mm")
EMBEDDINGS = _names("embedding embedding_bag")
RECURRENT = _names("lstm gru rnn_tanh rnn_relu")
CELLS = frozenset(f"{name}_cell" for name in RECURRENT)
NORMS = _names("layer_norm rms_norm batch_norm group_norm instance_norm normalize")
SOFTMAXES = _names("softmax log_softmax softmin")
REDUCTIONS = _names("mean sum var std norm vector_norm var_mean")
POOLINGS = _names("mean nanmean sum nansum max amax min amin median logsumexp")
ROUTING = _names("topk argmax argsort sort multinomial max")
LOSSES = _names(
    "cross_entropy nll_loss binary_cross_entropy binary_cross_entropy_with_logits mse_loss l1_loss smooth_l1_loss "
    "huber_loss kl_div ctc_loss"
)
TAKE_LOG_PROBABILITIES = _names("nll_loss kl_div ctc_loss")
REGRESSION_LOSSES = _names("mse_loss l1_loss smooth_l1_loss huber_loss")
TAKE_LOGITS = _names("cross_entropy binary_cross_entropy_with_logits")
FUSED_ATTENTION, MULTI_HEAD = "scaled_dot_product_attention", "multi_head_attention_forward"

# These give no tensor, or one that owes nothing to the values of those that they were given.
PASSIVE = _names(
    "shape size dim ndim dtype device numel stride is_contiguous is_floating_point is_cuda is_nested layout "
    "requires_grad grad_fn len is_leaf is_sparse is_complex is_quantized element_size storage_offset"
)
FRESH = _names(
    "zeros_like ones_like empty_like full_like rand_like randn_like new_zeros new_ones new_empty new_full new_tensor "
    "zeros ones empty rand randn"
)
TAKES_A_MODEL = _names("type_as to view_as reshape_as expand_as")  # their other tensors give only a format or shape
EXPOSING = _names("numpy array dlpack data_ptr storage untyped_storage")  # they hand out the memory itself
EXPORTING = _names("item float tolist numpy array tensor new_tensor")  # they hand out values without their gradient
_IN_PLACE = _names("iadd isub imul itruediv idiv ipow")


_SYNONYMS = {"expit": "sigmoid", "sparse_mm": "mm", "sparse_addmm": "addmm"}


def name_of(function: Any) -> str:
    """Return the plain name of a function, method, operator or property, which its in-place form shares."""
    name = getattr(function, "__name__", "call")
    if name == "__get__":
        name = function.__self__.__name__ if hasattr(function.__self__, "__name__") else "get"
    return _plain(name)


@cache
def _plain(name: str) -> str:
    plain = name.partition(".")[0].strip("_").removeprefix("special_").removeprefix("linalg_")
    return plain.removeprefix("i") if plain in _IN_PLACE else _SYNONYMS.get(plain, plain)
