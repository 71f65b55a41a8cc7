"""`conv`: the short convolution before a recurrence."""

from fusewright.ops.conv import inputs
from fusewright.ops.conv.spec import ConvSpec
from fusewright.ops.op import Op
from fusewright.ops.traced import Traced

CONV = Traced(ConvSpec, switch="fuse_recurrent")
CAUSAL_CONV = Op(ConvSpec, "run_conv", inputs.conv_inputs, inputs.examples, traced=CONV)
