"""A plan's predicted figures, as ``TORCH_LOGS=activation_memory_plan`` prints them."""

from dataclasses import dataclass


def format_bytes(nbytes: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes} B"


@dataclass(frozen=True)
class PlanSummary:
    """One graph's figures. This is the log record's argument, for handlers to read."""

    solver: str
    budget: float
    saved_bytes: int
    # None where the budget does not limit saved bytes.
    budget_bytes: int | None
    predicted_peak_bytes: int
    peak_location: str
    recomputed_flops: int
    forward_flops: int
    # Whether the solver's answer to its knapsack is proved; None if it was not asked.
    proved_optimal: bool | None
    largest_saved: tuple[tuple[int, str], ...]
    # The regions that run in tiles, and the wide tensors at the peak that could not.
    tiled: tuple[str, ...] = ()
    untiled: tuple[tuple[int, str], ...] = ()
    alive_at_peak: tuple[tuple[int, str], ...] = ()

    def __str__(self) -> str:
        saved = format_bytes(self.saved_bytes)
        if self.budget_bytes is not None:
            saved += f" of {format_bytes(self.budget_bytes)} allowed"
        proof = {True: "proved", False: "not proved", None: "no search was needed"}
        lines = [
            f"Activation memory plan: budget {self.budget}, solver {self.solver}",
            f"  saved: {saved}",
            f"  predicted peak: {format_bytes(self.predicted_peak_bytes)}, "
            f"in {self.peak_location}",
            f"  recomputed: {self.recomputed_flops / max(self.forward_flops, 1):.1%} "
            "of forward FLOPs",
            f"  optimum: {proof[self.proved_optimal]}",
            "  largest saved tensors:" + ("" if self.largest_saved else " none"),
        ]
        lines += [f"    {format_bytes(n)} {what}" for n, what in self.largest_saved]
        if self.alive_at_peak:
            lines.append("  alive at the peak:")
            lines += [f"    {format_bytes(n)} {what}" for n, what in self.alive_at_peak]
        if self.tiled:
            lines += ["  in tiles:", *(f"    {region}" for region in self.tiled)]
        if self.untiled:
            lines.append("  could not be tiled:")
            lines += [f"    {format_bytes(n)} {what}" for n, what in self.untiled]
        return "\n".join(lines)
