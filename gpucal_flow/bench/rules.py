"""A bench's findings: whether it finished, whether the data arrived intact, and who is slow."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median

from gpucal_flow.bench.model import Bench, Stop, rank_list, size_label
from gpucal_flow.bench.slow_links import slow_links
from gpucal_flow.health.rules.verdicts import REPLACE_NODE
from gpucal_flow.model.criteria import Criteria
from gpucal_flow.model.findings import Evidence, Finding, ranked
from gpucal_flow.util.grouping import grouped
from gpucal_flow.util.wording import counted

# A link that trained at half its width or speed must show, and healthy ones spread by far less.
_LINK_TOLERANCE_PCT = 30
# On CPUs the ranks share their cores with each other and with the transport.
_CPU_TOLERANCE_PCT = 70
_READ_THE_LOGS = "Run it again with NCCL_DEBUG=WARN, and read those ranks' output."
_STOPS = {
    "silent": (
        "No response from {who}",
        "Check those nodes with `gpucal check`, or raise --timeout if they were slow.",
    ),
    "error": ("An error on {who}", _READ_THE_LOGS),
    "hung": ("No progress on {who}", f"{_READ_THE_LOGS} If the links are only slow, raise --timeout."),
}


def bench_findings(bench: Bench) -> list[Finding]:
    on_cpus, asked_pct = bench.backend == "gloo", bench.plan.tolerance_pct
    usual_pct = (_CPU_TOLERANCE_PCT,) * 2 if on_cpus else (Criteria().peer_tolerance_pct, _LINK_TOLERANCE_PCT)
    gemm_pct, link_pct = usual_pct if asked_pct is None else (asked_pct, asked_pct)
    findings = [*_wrong_results(bench), *_slow_gemms(bench, gemm_pct), *slow_links(bench, link_pct)]
    if alone := _without_peers(bench):
        message = f"No two groups were alike in {', '.join(alone)}, so there is nothing to compare their speed with."
        findings.append(Finding("ungraded", "skipped", "Not graded", message))
    if on_cpus:
        message = "These figures are gloo's, and say nothing about GPUs or their links."
        findings.append(Finding("on-cpus", "info", "Measured on CPUs", message))
    if bench.stop:
        findings.insert(0, _stopped(bench, bench.stop))
    else:
        measured = {transfer.test for transfer in bench.transfers} | {"gemm"}
        if missed := [test for test in bench.plan.tests if test not in measured]:
            findings.append(Finding("one-rank", "skipped", "Not measured", f"{', '.join(missed)}: there is one rank."))
    return ranked(findings)


def _without_peers(bench: Bench) -> list[str]:
    alike = Counter((one.test, len(one.ranks), one.nodes, one.size_bytes) for one in bench.transfers)
    alike.update(("gemm", 1, 1, gemm.matrix_size) for gemm in bench.gemms)
    ungraded = {key[0] for key in alike} - {key[0] for key, count in alike.items() if count > 1}
    return [test for test in bench.plan.tests if test in ungraded]


def _stopped(bench: Bench, stop: Stop) -> Finding:
    kept = " What was measured until then is kept." if bench.gemms or bench.transfers else ""
    message = f"The bench stopped in {stop.during}{f': {stop.detail}' if stop.detail else ''}.{kept}"
    if stop.cause == "interrupted":
        action = "A launcher ends every rank when one dies: its own output says which was first."
        return Finding("stopped", "unknown", "The bench was interrupted", message, action)
    title, action = _STOPS[stop.cause]
    title = title.format(who=rank_list(bench, stop.ranks))
    evidence: Evidence = {"cause": stop.cause, "during": stop.during}
    return Finding("stopped", "fail", title, message, action, None, bench.host_of(stop.ranks), evidence)


def _wrong_results(bench: Bench) -> Iterator[Finding]:
    def finding(ranks: Sequence[int], test: str, message: str, action: str) -> Finding:
        title = f"Wrong results on {rank_list(bench, ranks)}"
        return Finding(
            "wrong-results", "fail", title, message, action, "hardware", bench.host_of(ranks), {"test": test}
        )

    if ranks := [gemm.rank for gemm in bench.gemms if gemm.wrong_results]:
        yield finding(ranks, "gemm", "Equal GEMMs gave different products.", REPLACE_NODE)
    wrong = [transfer for transfer in bench.transfers if transfer.wrong_ranks]
    for test in dict.fromkeys(transfer.test for transfer in wrong):
        corrupt = [transfer for transfer in wrong if transfer.test == test]
        message = f"In {test}, first at {size_label(corrupt[0].size_bytes)}, they received the wrong data."
        action = "The sender or a link may be at fault: keep the whole group out of jobs, and run --tests pairwise."
        yield finding(sorted({rank for transfer in corrupt for rank in transfer.wrong_ranks}), test, message, action)
    if not ranks and not wrong and (count := len(bench.gemms) + len(bench.transfers)):
        yield Finding("wrong-results", "pass", "Results", f"{counted(count, 'measurement')} checked, and all correct.")


def _slow_gemms(bench: Bench, tolerance_pct: float) -> Iterator[Finding]:
    alike = grouped(bench.gemms, lambda gemm: (bench.ranks[gemm.rank].gpu, gemm.matrix_size))
    for gemms in (gemms for gemms in alike.values() if len(gemms) > 1):
        # Leaving out any one of the slower half gives the same median.
        theirs = median(sorted(gemm.tflops for gemm in gemms)[1:])
        for gemm in (gemm for gemm in gemms if gemm.tflops < theirs * (1 - tolerance_pct / 100)):
            yield Finding(
                "slow-gemm",
                "warn",
                f"Slow GEMM on {rank_list(bench, [gemm.rank])}",
                f"{gemm.tflops:,.4g} TFLOPS: {gemm.tflops / theirs:.0%} of its peers' median ({theirs:,.4g}).",
                "`gpucal check --level burn` on that node tells heat from a power cap.",
                subject=bench.host_of([gemm.rank]),
                evidence={"rank": gemm.rank, "tflops": gemm.tflops, "peers": theirs},
            )
