"""TabICL and Chronos checkpoints with random weights. Writing one imports PyTorch."""

from pathlib import Path

import numpy as np

from evorun.learners.pretrained.weights import CLASSIFIER_FILE, REGRESSOR_FILE


def write_tabicl(directory, max_classes):
    """The checkpoint has the layout that the package's trainer writes."""
    import torch
    from tabicl._model.tabicl import TabICL

    config = {"max_classes": max_classes, "num_quantiles": 19, "embed_dim": 8, "col_num_inds": 4}
    config |= {"zero_init": False, "row_num_cls": 1}
    for stage in ("col", "row", "icl"):
        config |= {f"{stage}_num_blocks": 1, f"{stage}_nhead": 2}
    torch.manual_seed(0)
    path = Path(directory, CLASSIFIER_FILE if max_classes else REGRESSOR_FILE)
    path.parent.mkdir(exist_ok=True)
    torch.save({"config": config, "state_dict": TabICL(**config).state_dict()}, path)
    return path


def write_chronos(directory, version):
    import chronos
    import torch

    forecasting = {"context_length": 64, "quantiles": [0.01, *np.arange(1, 10) / 10, 0.99]}
    forecasting |= {"input_patch_size": 8, "input_patch_stride": 8, "output_patch_size": 8}
    forecasting["use_reg_token"] = True
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    sizes |= {"chronos_config": forecasting, "chronos_pipeline_class": f"Chronos{version}Pipeline"}
    torch.manual_seed(0)
    if version == 2:
        model = chronos.Chronos2Model(chronos.chronos2.Chronos2CoreConfig(**sizes))
    else:
        model = chronos.Chronos3Model(chronos.Chronos3Config(**sizes))
    model.save_pretrained(directory)
