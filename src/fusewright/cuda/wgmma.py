"""Spells the warpgroup product, which is another instruction for each width and layout."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fusewright.loops.form import SharedMatrix, WarpgroupProduct


@dataclass(frozen=True)
class ProductForm:
    width: int
    is_bfloat16: bool
    transposes_left: bool
    transposes_right: bool
    is_left_shared: bool

    @staticmethod
    def of(product: WarpgroupProduct) -> ProductForm:
        left, right = product.left, product.right
        return ProductForm(
            2 * product.sums.lanes,
            right.start.buffer.dtype is torch.bfloat16,
            isinstance(left, SharedMatrix) and left.panel_bytes is not None,
            right.panel_bytes is not None,
            isinstance(left, SharedMatrix),
        )

    @property
    def tag(self) -> str:
        flags = self.is_bfloat16, self.transposes_left, self.transposes_right
        return f"ProductForm<{self.width}, {', '.join(str(int(flag)) for flag in flags)}>"

    @property
    def definition(self) -> str:
        count, kind = self.width // 2, "bf16" if self.is_bfloat16 else "f16"
        sums = ", ".join(f"%{number}" for number in range(count))
        outputs = ", ".join(f'"+f"(sums[{number}])' for number in range(count))
        flags = f"{self.transposes_right:d}"
        if self.is_left_shared:
            left_type, left, inputs = "u64", f"%{count + 2}", '"l"(left)'
            flags = f"{self.transposes_left:d}, {flags}"
        else:
            left_type = "Words<4>"
            left = "{" + ", ".join(f"%{count + 2 + number}" for number in range(4)) + "}"
            inputs = ", ".join(f'"r"(left.at[{number}])' for number in range(4))
        return (
            f"ROUTINE void multiply_tiles({self.tag}, float* sums, {left_type} left, u64 right, "
            "int adds) {\n"
            f'  asm volatile("{{.reg .pred adds; setp.ne.b32 adds, %{count}, 0; "\n'
            f'    "wgmma.mma_async.sync.aligned.m64n{self.width}k16.f32.{kind}.{kind} "\n'
            f'    "{{{sums}}}, {left}, %{count + 1}, adds, 1, 1, {flags};}}"\n'
            f'    : {outputs}\n    : "r"(adds), "l"(right), {inputs});\n}}'
        )
