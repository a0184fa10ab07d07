"""Hybrids made from a random layer. Without a GPU, both of their sides are on the CPU."""

import octomoe as om
from cases import make_case
from conftest import Backend
from octomoe.hybrid import slices
from octomoe.hybrid.pinned import host_empty
from parts import some_experts

EXPERTS = 11
RESIDENT = {"scattered": [9, 2, 4], "first": range(4), "none": []}


def whole_case(device, tokens=9, **options):
    return make_case(Backend(device, "a16"), tokens=tokens, experts=EXPERTS, top_k=3, **options)


def hybrid_of(case, resident=RESIDENT["scattered"], **options):
    rest = [expert for expert in range(EXPERTS) if expert not in resident]
    rest = range(len(resident), EXPERTS) if isinstance(resident, range) else rest
    host = some_experts(case.experts, rest, EXPERTS, "cpu")
    pinned = slices.empty_like(host, len(rest), host_empty, first_expert=host.first_expert)
    slices.copy_into(pinned, host, range(len(rest)), wait=True)
    gpu = some_experts(case.experts, resident, EXPERTS) if resident else None
    return om.Hybrid(gpu, pinned, **options)


def resident(experts):
    gpu = experts.gpu_experts if isinstance(experts, om.Hybrid) else experts
    return [] if gpu is None else om._subset.held_ids(gpu)
