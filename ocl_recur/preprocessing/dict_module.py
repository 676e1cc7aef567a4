"""The adapter that calls a module with the fields of packed dict rows."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ocl_recur.preprocessing.dict_rows import MASK_KEY, DictLayout, iter_field_columns

TOKEN_IDS_KEY = "input_ids"


class DictInputModule(nn.Module):
    """Unpacks a batch, with each sequence padded to the batch's longest, and passes it to `module`.

    The fields that `module.forward` names are passed as keywords, and all of them if it takes `**kwargs`. If it names
    none, it gets one dict.
    """

    def __init__(self, module: nn.Module, layout: DictLayout) -> None:
        super().__init__()
        self.module, self.layout = module, layout
        parameters = inspect.signature(module.forward).parameters
        takes_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        self.keywords = [name for name in layout if takes_any_keyword or name in parameters]
        # Without a mask, a prediction would depend on the longest row of its batch.
        self.adds_mask = MASK_KEY in parameters and MASK_KEY not in layout
        # A decoder finds each row's last token by this id.
        self.pad_token_id = getattr(getattr(module, "config", None), "pad_token_id", None) or 0
        self.float_dtype = next((p.dtype for p in module.parameters() if p.is_floating_point()), torch.float32)

    def forward(self, X: Tensor) -> Any:
        fields, added_fields = {}, dict[str, Tensor]()
        for name, columns in iter_field_columns(self.layout):
            kind, shape = self.layout[name]
            if kind != "sequence":
                fields[name] = (
                    X[:, columns].reshape(len(X), *shape).to(self.float_dtype if kind == "float" else torch.int64)
                )
                continue
            lengths = X[:, columns.start - 1, None].clamp(1, shape[0])  # a probe batch is all zeros
            values = X[:, columns][:, : int(lengths.max())].long()
            mask = torch.arange(values.shape[1], device=X.device) < lengths
            fields[name] = values.masked_fill(~mask, self.pad_token_id if name == TOKEN_IDS_KEY else 0)
            if name == MASK_KEY:
                fields[name][:, 0] = 1  # already so, except in a probe batch, where a masked mean would be NaN
            if self.adds_mask:
                added_fields.setdefault(MASK_KEY, mask.long())
        if not self.keywords:
            return self.module(fields)
        return self.module(**{name: fields[name] for name in self.keywords}, **added_fields)


@dataclass
class DictModuleFactory:
    """Wraps each module that `create_module` returns in a `DictInputModule`."""

    create_module: Callable[[], Any]
    layout: DictLayout

    def __call__(self) -> Any:
        module = self.create_module()
        return DictInputModule(module, self.layout) if isinstance(module, nn.Module) else module
