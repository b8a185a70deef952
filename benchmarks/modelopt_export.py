"""ModelOpt's own export of what `mlp-nvfp4` quantizes, under `max`. export_speed.py times this.

python benchmarks/modelopt_export.py SOURCE OUT
"""

import copy
import sys

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from transformers import AutoModelForCausalLM


def main(source, output):
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    config = copy.deepcopy(mtq.W4A16_NVFP4_CFG)
    config["quant_cfg"].append({"quantizer_name": "*self_attn*", "enable": False})
    export_hf_checkpoint(mtq.quantize(model, config), export_dir=output)


if __name__ == "__main__":
    main(*sys.argv[1:])
