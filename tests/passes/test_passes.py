"""Each pass, by the plan that is printed after it."""

import textwrap

import pytest

from gen_ensemble import SpecError
from gen_ensemble.data.columns import TypeHint
from gen_ensemble.frontends.inputs import Inputs
from gen_ensemble.ir.artifacts import FeatureStore, TableSource
from gen_ensemble.ir.expressions.parse import parse
from gen_ensemble.ir.plan import (
    CrossJoin,
    Exploration,
    Filter,
    Input,
    Join,
    Plan,
    Scan,
    Select,
    TopK,
    Union,
    Unnest,
    Unpivot,
)
from gen_ensemble.ir.printing import plan_text
from gen_ensemble.passes.deferring import defer_filters, defer_joins
from gen_ensemble.passes.optimize import PASSES, optimize
from gen_ensemble.passes.precompute import precompute_tables
from gen_ensemble.passes.pushdown import push_down_filters, push_down_joins, push_down_limit
from gen_ensemble.passes.request_size import bound_request_size


def table(name, key, *columns, live=False):
    store = FeatureStore("http://127.0.0.1:1", key, {}, None, {}, 100, 1, name) if live else None
    return TableSource(
        name, f"{name}.parquet", (key,), columns, dict.fromkeys([key, *columns], TypeHint()), store=store
    )


USERS = table("users", "user", "budget")
ITEMS = table("items", "item", "brand", "price")
BRANDS = table("brands", "brand", "rating")
STOCK = table("stock", "item", "left", "depot", live=True)
DEPOTS = table("depots", "depot", "open")


def plan_of(rows):
    return Plan("shop", Select(rows), Inputs({}, {}, {}))


def retrieval(tables=(), conditions=(), sizes=(5,), max_candidates=None):
    pairs = CrossJoin(Join(Input(1000), (USERS,)), Scan(ITEMS))
    if tables:
        pairs = Join(pairs, tables)
    if conditions:
        pairs = Filter(pairs, tuple(map(parse, conditions)), " and ".join(conditions))
    sources = tuple(Unnest(pairs, f"list{number}", "offers", k) for number, k in enumerate(sizes))
    return plan_of(Union(sources, max_candidates))


def assert_prints(plan, expected):
    assert plan_text(plan) == textwrap.dedent(expected).strip()


def test_what_needs_a_store_waits_for_the_candidates():
    plan = retrieval((BRANDS, STOCK, DEPOTS), ["rating > 2", "left > 0", "open == 1"])
    assert_prints(
        defer_filters(defer_joins(plan)),
        """
        Select
          Filter left > 0 and open == 1
            Join live stock by item, depots by depot
              Union
                Unnest list0, column=offers, k=5
                  Filter rating > 2
                    Join brands by brand
                      CrossJoin
                        Join users by user
                          Input at most 1000 rows
                        Scan items by item
        """,
    )


def test_an_items_tables_are_joined_to_the_catalog():
    assert_prints(
        push_down_joins(retrieval((BRANDS,))),
        """
        Select
          Union
            Unnest list0, column=offers, k=5
              CrossJoin
                Join users by user
                  Input at most 1000 rows
                Join brands by brand
                  Scan items by item
        """,
    )


def test_only_conditions_on_items_alone_reach_the_catalog():
    assert_prints(
        push_down_filters(retrieval(conditions=["price > 1", "price < budget", "budget > 0"], sizes=(5, 7))),
        """
        Select
          Union
            Unnest list0, column=offers, k=5
              #1 Filter price < budget and budget > 0
                CrossJoin
                  Join users by user
                    Input at most 1000 rows
                  Filter price > 1
                    Scan items by item
            Unnest list1, column=offers, k=7
              (#1)
        """,
    )


@pytest.mark.parametrize(
    ("rules", "unpivot"),
    [
        ({}, "Unpivot item, limit=3"),
        ({"caps": {"brand": 1}}, "Unpivot item"),
        ({"explore": Exploration("user", 1.0)}, "Unpivot item"),
    ],
)
def test_a_limit_is_pushed_down_only_where_no_other_item_can_win(rules, unpivot):
    plan = plan_of(TopK(Unpivot(Input(10), "item"), 3, **rules))
    assert plan_text(push_down_limit(plan)).splitlines()[2].strip() == unpivot


def test_the_candidates_bound_a_requests_users():
    assert_prints(
        bound_request_size(retrieval(sizes=(30,), max_candidates=100)),
        """
        Select
          Union max_users=3, max_candidates=90
            Unnest list0, column=offers, k=30
              CrossJoin
                Join users by user
                  Input at most 3 rows
                Scan items by item
        """,
    )
    with pytest.raises(SpecError, match="one user alone may have 130"):
        bound_request_size(retrieval(sizes=(30, 100), max_candidates=100))


def test_files_are_precomputed_but_not_those_that_a_store_keys():
    assert_prints(
        precompute_tables(defer_joins(retrieval((STOCK, DEPOTS)))),
        """
        Select
          Join live stock by item, depots by depot
            Union
              Unnest list0, column=offers, k=5
                CrossJoin
                  Join users by user, precomputed
                    Input at most 1000 rows
                  Scan items by item, precomputed
        """,
    )


@pytest.mark.parametrize("rewrite", [*PASSES, precompute_tables])
def test_a_pass_leaves_its_input_alone_and_finds_nothing_to_do_twice(rewrite):
    plan = retrieval((BRANDS, STOCK), ["rating > 2", "left > 0", "price < budget"])
    before = plan_text(plan)
    optimized = optimize(plan)
    assert plan_text(plan) == before
    assert plan_text(rewrite(optimized)) == plan_text(optimized)
