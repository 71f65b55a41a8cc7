"""Import this before vLLM. It keeps vLLM on loopback, and has it and its workers find the test platform."""

import os
import sys
from pathlib import Path

ROOT, _SITE = Path(__file__).parents[3], Path(__file__).with_name("site")

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
)
os.environ.pop("VLLM_TARGET_DEVICE", None)
if str(_SITE) not in sys.path:
    sys.path.append(str(_SITE))
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join([*inherited, str(ROOT), str(_SITE)])
