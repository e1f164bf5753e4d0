"""Emits `retrieve.shortlist`: each user's most promising candidates, for which alone anything more is computed."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.emit.context import EmitContext
from gen_ensemble.codegen.emit.relation import Relation, Retrieval
from gen_ensemble.codegen.emit.top_k import rank
from gen_ensemble.codegen.emit.union import spread
from gen_ensemble.codegen.probes import expose
from gen_ensemble.ir import plan
from gen_ensemble.repository.stages import SHORTLISTED
from gen_ensemble.runtime.ensemble import Tensors


def emit_shortlist(context: EmitContext, node: plan.TopK) -> Relation:
    ranked = rank(context, node)
    source = ranked.source
    pairs = source.pairs
    assert pairs and pairs.candidates and isinstance(pairs.origin, Retrieval)
    all_rows = source.known_rows
    positions = ranked.best.positions.reshape(-1)
    is_real = positions >= 0
    ranks = spread((positions.size().arange() % node.k + 1).compress(is_real), positions.compress(is_real), all_rows)
    is_kept = ranks.values.reshape(-1) > 0
    # The rows stay in the catalog's order, by which the next ranking breaks ties.
    rows = all_rows.where(is_kept | ranked.places.is_placed if ranked.places else is_kept)
    assert rows.index
    index = rows.index.shaped(-1)
    expose(node.label, "rank", ranks)
    expose(SHORTLISTED, "user", pairs.owners.within(rows).values)
    expose(SHORTLISTED, "item", pairs.items.within(rows))
    expose(SHORTLISTED, "candidate", index)

    own = {
        f"{node.name}_score": Column(ranked.scores.unsqueeze(1).shaped(-1, 1), all_rows),
        f"{node.name}_rank": ranks,
    }
    candidates = pairs.candidates.within(rows)
    retrieval = replace(pairs.origin, found={**pairs.origin.found, **own}, shortlisted=index)

    def sample(generated: bool = False) -> Tensors:
        given = source.sample(generated)
        users, items = (given[value.name] for value in (retrieval.pairs.users, retrieval.pairs.items))
        return given | retrieval.stand_ins(users, items, dict.fromkeys(own, np.ones(len(users))))

    return replace(
        source,
        raw=candidates,
        sample=sample,
        rows=rows,
        outputs=None,
        computed={**source.computed, **own},
        pairs=replace(pairs, candidates=candidates, origin=retrieval),
        conditions=ranked.waiting,
    )
