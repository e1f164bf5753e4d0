"""Finds the sources that need no model in a folder of tables: vectors, neighbours and a measure of popularity."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gen_ensemble.data.inference import UNNAMED
from gen_ensemble.errors import Error, SpecError, listing
from gen_ensemble.frontends.tables.files import look_at
from gen_ensemble.tools.init.artifacts import loose_files
from gen_ensemble.tools.init.keys import Drafted, draft_tables
from gen_ensemble.tools.init.stages import StageArtifacts, id_of_vectors, lacks_ids

_NEIGHBOR_COLUMNS = {"neighbor", "score"}
_USER_WORDS = {"user", "users", "userid", "customer", "customers", "member", "members", "visitor", "visitors", "query"}
_CATALOG_WORDS = {"catalog", "catalogue", "items", "products"}
_POPULARITY_WORDS = {"popularity", "views", "clicks", "sales", "purchases", "orders", "plays", "downloads", "votes"}
_POPULARITY_NAMES = re.compile(r"((n|num) )?ratings|count|(view|click|purchase|order|play|vote|rating)s? count")


@dataclass(frozen=True)
class Popularity:
    # The column whose name says that it measures popularity, if just one does, and all the catalogue's numbers.
    column: str | None
    choices: Sequence[str]


@dataclass(frozen=True)
class PlainSources:
    tables: Sequence[Drafted]
    item: str | None
    # Why that is the item, or what the user can choose from.
    comment: str
    popularity: Popularity = Popularity(None, ())
    neighbors: Path | None = None
    # The items' vectors are in a file, or in a column of the catalogue.
    embeddings: Path | None = None
    lacks_ids: bool = False
    vector_columns: Sequence[str] = ()
    # The columns of the users' tables that could be the query.
    queries: Sequence[str] = ()


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _columns(table: Drafted, kind: str, is_list: bool) -> list[str]:
    """Returns the columns beside the key whose type matches `kind`."""
    return [
        name
        for name, shown in look_at(table.location)[0].items()
        if re.fullmatch(kind, shown.type or "") and bool(shown.is_list) == is_list
        if name != table.key and not UNNAMED.fullmatch(name)
    ]


def _vector_columns(tables: Sequence[Drafted]) -> list[str]:
    return [name for table in tables for name in _columns(table, r"float\d+", is_list=True)]


def find_popularity(tables: Sequence[Drafted], item: str | None) -> Popularity:
    own = [table for table in tables if item and table.key == item]
    numbers = [name for table in own for name in _columns(table, r"(u?int|float)\d+", is_list=False)]
    numbers = [name for name in numbers if "id" not in _words(name)]
    # The best of a rank is its lowest value, and a price for each click is no count.
    named = [name for name in numbers if not {"rank", "per", "price", "tax", "last"} & set(_words(name))]
    named = [
        name
        for name in named
        if _POPULARITY_WORDS & set(_words(name)) or _POPULARITY_NAMES.fullmatch(" ".join(_words(name)))
    ]
    return Popularity(named[0] if len(named) == 1 else None, named or numbers)


def _item_of_neighbors(path: Path) -> str | None:
    names = {name for name in look_at(str(path))[0] if not UNNAMED.fullmatch(name)}
    others = names - _NEIGHBOR_COLUMNS
    return others.pop() if names >= _NEIGHBOR_COLUMNS and len(others) == 1 else None


def _only(paths: Collection[Path], kind: str, remedy: str, folder: Path) -> Path | None:
    if len(paths) > 1:
        names = listing(path.relative_to(folder) for path in paths)
        raise SpecError(f"it holds several files of {kind}: {names}", remedy, where=folder)
    return next(iter(paths), None)


def _keyed_tables(paths: Sequence[Path]) -> list[Drafted]:
    """A file without a key, such as a log of events, is no table."""
    given = [f"{path}:{key}" if (key := id_of_vectors(path)) else str(path) for path in paths]
    return [table for table in draft_tables(given, ()) if table.key or table.choices]


def _is_of_users(table: Drafted) -> bool:
    return bool(_USER_WORDS & {*_words(table.key or ""), *_words(table.name)})


def _item(given: StageArtifacts, neighbors_item: str | None, tables: Sequence[Drafted]) -> tuple[str | None, str]:
    """Returns the column of item ids, and why, or else what to choose from."""
    if given.item:
        return given.item, ""
    if neighbors_item:
        return neighbors_item, "the column beside `neighbor` and `score`"
    if given.embeddings and (key := id_of_vectors(given.embeddings)):
        return key, "the ids of the embeddings"
    of_users = {table.key for table in tables if _is_of_users(table)}
    keys = list(dict.fromkeys(table.key for table in tables if table.key))
    if len(others := [key for key in keys if key not in of_users]) == 1:
        return others[0], "the only key that is not named after users"
    return None, "name the column of item ids" + (f", such as one of {listing(keys)}," if keys else "") + " with --item"


def find_sources(folder: Path, given: StageArtifacts, given_tables: Sequence[Drafted]) -> PlainSources:
    """What `given` and `given_tables` name is not looked for."""
    readable = {}
    for path in (path for suffix in (".parquet", ".csv") for path in loose_files(folder, suffix)):
        with contextlib.suppress(Error):
            readable[path] = _item_of_neighbors(path)
    neighbors = _only([path for path in readable if readable[path]], "neighbours", "Move all but one away.", folder)
    tables = list(given_tables) or _keyed_tables([path for path in readable if not readable[path]])
    if not (tables or given.embeddings):
        cause = "it holds no saved workflow and no model, and no table of items"
        raise SpecError(cause, "Name them with --workflow, --model or --table.", where=folder)
    item, comment = _item(given, readable[neighbors] if neighbors else None, tables)
    if item is None:
        return PlainSources(tables, item, comment)

    tables = [replace(table, key=item, comment="") if item in table.choices else table for table in tables]
    tables = [table for table in tables if table.key or given_tables]
    vector_files = [path for path in readable if id_of_vectors(path) == item and not _is_catalog(path, tables, item)]
    embeddings = given.embeddings or _only(
        [*vector_files, *loose_files(folder, ".faiss")], "vectors", "Choose with --embeddings.", folder
    )
    not_tables = {path.resolve() for path in (*vector_files, embeddings) if path}
    tables = [table for table in tables if Path(table.location).resolve() not in not_tables]
    # The first table with the item as its key is the catalogue: one named so, or else the one with most columns.
    tables.sort(key=lambda table: -len(look_at(table.location)[0]))
    tables.sort(key=lambda table: (table.key != item, not _CATALOG_WORDS & set(_words(table.name))))
    of_items = [table for table in tables if table.key == item]
    if len(of_items) > 1:
        tables[0] = replace(tables[0], comment="the first table with this key is the catalogue")
    return PlainSources(
        tables,
        item,
        comment,
        find_popularity(tables, item),
        neighbors,
        embeddings,
        embeddings is not None and lacks_ids(embeddings, item),
        _vector_columns(of_items),
        _vector_columns([table for table in tables if table.key and table.key != item and _is_of_users(table)]),
    )


def _is_catalog(path: Path, tables: Sequence[Drafted], item: str) -> bool:
    """A table of ids and several floats looks like vectors, unless one of them measures popularity."""
    own = [table for table in tables if Path(table.location) == path]
    return find_popularity(own, item).column is not None
