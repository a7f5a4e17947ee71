"""Every plugin that a graph may hold. A new plugin adds one line here."""

from tp_plugins.activation import ActAndMul, Gate
from tp_plugins.add import Add
from tp_plugins.attention import PagedAttention
from tp_plugins.bias import Bias
from tp_plugins.cast import Cast
from tp_plugins.columns import Columns, Zeros
from tp_plugins.dora import Dora
from tp_plugins.embedding import Embedding
from tp_plugins.epilogue import Epilogue
from tp_plugins.fp8_gemm import Fp8Gemm
from tp_plugins.gated_delta import GatedDeltaNet
from tp_plugins.gemm import Gemm
from tp_plugins.gemm.gated import GatedGemm
from tp_plugins.greedy import ArgmaxReduce, PartialArgmax
from tp_plugins.lora import Lora
from tp_plugins.matmul import MatMul
from tp_plugins.moe import FusedMoe
from tp_plugins.norm import MeanSquares, RmsNorm
from tp_plugins.qserve_gemm import QServeGemm
from tp_plugins.qserve_gemm.adapted import AdaptedQServeGemm
from tp_plugins.quantize import Dequantize, Quantize
from tp_plugins.rope import Rope
from tp_plugins.sampling import TopKTopPSample
from tp_plugins.soft_cap import SoftCap
from tp_plugins.w4a16_gemm import W4A16Gemm
from tp_plugins.w4a16_gemm.adapted import AdaptedW4A16Gemm

AnyPlugin = (
    ActAndMul
    | AdaptedQServeGemm
    | AdaptedW4A16Gemm
    | Add
    | Bias
    | Cast
    | Columns
    | Dequantize
    | Dora
    | TopKTopPSample
    | Embedding
    | Epilogue
    | Fp8Gemm
    | FusedMoe
    | Gate
    | GatedDeltaNet
    | GatedGemm
    | Gemm
    | Lora
    | MatMul
    | MeanSquares
    | PagedAttention
    | ArgmaxReduce
    | QServeGemm
    | Quantize
    | RmsNorm
    | Rope
    | SoftCap
    | PartialArgmax
    | W4A16Gemm
    | Zeros
)  # fmt: skip
