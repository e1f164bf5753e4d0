"""Writes seeded random functions in the ways that pandas users do, and the awkward rows to run them on."""

import math
import random
import re

import pandas as pd

ROWS = 28
_TEXTS = ["", "a", "b", "ab", "A b", " ab ", "a,b,a", "Straße", "İstanbul", "ΟΔΟΣ", "東京", "é😀", "12", "٣", "nan", "None"]  # fmt: skip
_REALS = [math.nan, math.nan, 0.0, 1.0, -1.0, 2.0, 3.0, 0.1, 0.5, 2.5, -2.5, 2.675, 100.0]


def rows():
    rng = random.Random(0)

    def column(chosen, usual, dtype=None):
        values = [*chosen, *rng.choices(usual, k=ROWS - len(chosen))]
        rng.shuffle(values)
        return pd.Series(values, dtype=dtype)

    few = range(-3, 8)
    times = [pd.Timestamp("2024-02-27") + pd.Timedelta(hours=31 * step) for step in range(-20, 20)]
    return pd.DataFrame(
        {
            "big": column([2**63 - 1, -(2**63) + 1, 2**53 + 1, 3 * 10**9], few),
            "n": column(few, few),
            "tiny": column([127, -128, 100], few, "int8"),
            "mid": column([2**31 - 1, -(2**31), 70_000], few, "int32"),
            "f": column([*_REALS, math.inf, -math.inf, 1e300, 2.0**53], _REALS),
            "g": column([*_REALS, math.inf], _REALS, "float32"),
            "s": column([*_TEXTS, None, None, None], _TEXTS),
            "u": column(_TEXTS, _TEXTS),
            "c": column([], [True, False]),
            "t": column([None, pd.Timestamp("1969-12-31 23:59:59")], times),
        }
    )


# A word in capitals stands for one of its own forms, which are separated by ` ¦ ` or by lines. The forms of the first
# line hold nothing recursive. N is a column of numbers, B of conditions and S of text. X, P and W are the same for a row.
_GRAMMAR = {
    "INT": "0 ¦ 1 ¦ 2 ¦ 3 ¦ 5 ¦ 100 ¦ -1 ¦ 1000",
    "POSITIVE": "1 ¦ 2 ¦ 3 ¦ 7",
    "K": "INT ¦ INT ¦ 0.5 ¦ 2.0 ¦ 0.1 ¦ -2.5 ¦ LIMIT ¦ SCALES['a'] ¦ EDGES[-1]",
    "WORD": "'a' ¦ 'b' ¦ 'ab' ¦ ',' ¦ 'ß' ¦ '東' ¦ ' '",
    "SIGN": "+ ¦ - ¦ * ¦ / ¦ + ¦ * ¦ // ¦ %",
    "TEST": "< ¦ <= ¦ > ¦ >= ¦ == ¦ !=",
    "TYPE": "float ¦ 'float32' ¦ np.float64 ¦ int ¦ 'int64' ¦ np.int32",
    "PART": "hour ¦ day ¦ month ¦ year ¦ dayofweek",
    "NUMERIC": "'big' ¦ 'n' ¦ 'tiny' ¦ 'mid' ¦ 'f' ¦ 'g'",
    "N": """col ¦ col ¦ a ¦ a ¦ b ¦ df[NUMERIC] ¦ df.n ¦ df.f
        (N SIGN N) ¦ (N SIGN K) ¦ (K SIGN N) ¦ (-N) ¦ abs(N) ¦ (N ** 2) ¦ N.abs() ¦ N.fillna(K) ¦ N.fillna(N)
        N.clip(K, K) ¦ N.clip(lower=K) ¦ N.clip(upper=N) ¦ np.clip(N, 0, 5) ¦ N.round() ¦ N.round(1) ¦ np.floor(N) ¦ np.sign(N)
        N.where(B) ¦ N.where(B, K) ¦ N.where(B, N) ¦ N.mask(B, K) ¦ N.mask(B) ¦ N.where(lambda z: z > K, K) ¦ np.maximum(N, K)
        pd.Series(np.where(B, N, K)) ¦ pd.Series(np.select([B, B], [N, K], K)) ¦ pd.Series(np.nan_to_num(N))
        N.fillna(0).clip(-99, 99).astype(TYPE) ¦ N.astype(float) ¦ B.astype(TYPE) ¦ (B * K) ¦ N.add(K) ¦ N.rsub(N) ¦ N.copy()
        N.map({1: K, 2: K}) ¦ N.replace(INT, K) ¦ N.replace({0: np.nan, 1: K}) ¦ S.map(CODES) ¦ S.map(CODES).fillna(K)
        np.floor(np.log10(df.n.abs() * 1000.0)) ¦ pd.Series(np.searchsorted(EDGES, N)) ¦ pd.Series(pd.Categorical(S, ['b', 'a']).codes)
        S.str.len() ¦ S.str.count('a') ¦ S.str.split(',').str.len() ¦ df.t.dt.PART ¦ (df.t - pd.Timestamp('2024-02-01')).dt.days
        pd.cut(N, EDGES, labels=False) ¦ pd.Series(np.digitize(N, EDGES)) ¦ pd.cut(N, EDGES, labels=[7, 8, 9]).astype(float)
        scaled(N) ¦ scaled(N, by=K) ¦ scaled(*[N], **{'shift': K}) ¦ shifted(N) ¦ N.pipe(scaled, K) ¦ floored(N.copy()) ¦ floored(N)
        sum(N * w for w in (1, 2)) ¦ sum([df[name] for name in ('n', 'f')]) ¦ {k: N + k for k in range(3)}[2]
        df[['n', 'f']].sum(axis=1) ¦ df[['tiny', 'g']].max(axis=1) ¦ df[['n', 'f', 'g']].mean(axis=1) ¦ df.assign(z=N).z
        N.apply(lambda v: X) ¦ N.map(lambda v: X) ¦ N.apply(number) ¦ N.apply(number) ¦ N.apply(number, args=(K,))
        pd.Series([X for v in N]) ¦ pd.Series(np.array([X + k for v, k in zip(N, N.tolist())])) ¦ pd.Series([X for v in N.values])
        N.map(number, na_action='ignore') ¦ S.apply(measure) ¦ df[FRAME].apply(lambda r: ROW, axis=1)""",
    "B": """df.c ¦ (col TEST K) ¦ (a TEST K)
        (N TEST K) ¦ (N TEST N) ¦ (B & B) ¦ (B | B) ¦ (B ^ B) ¦ (~B) ¦ N.isna() ¦ S.notnull() ¦ pd.isna(N) ¦ N.between(K, K)
        N.isin([INT, K, K]) ¦ S.isin([WORD, WORD]) ¦ (S == WORD) ¦ (S != S) ¦ N.astype(bool) ¦ np.logical_and(B, B)
        S.str.contains(WORD, na=False) ¦ S.str.startswith(WORD).fillna(True) ¦ (S.str.endswith(WORD) == True)
        S.isin([None, 'a']) ¦ S.isin([np.nan]) ¦ df.eval('n > 1 & g <= 0.1 | not c') ¦ df.eval('0 < f + `tiny` < 3') ¦ S.str.match('[ab]', na=False)
        S.str.contains(WORD).astype(bool) ¦ N.apply(lambda v: bool(P)) ¦ S.apply(lambda w: bool(Q)) ¦ (df.t > '2024-02-27')""",
    "S": """df.s ¦ df.u ¦ df['s'] ¦ e
        S.str.lower() ¦ S.str.upper() ¦ S.str.strip() ¦ S.str[:2] ¦ S.str[-1] ¦ S.str[1:] ¦ S.str.replace(WORD, WORD)
        S.str.split(',').str[1] ¦ S.fillna(WORD) ¦ (S + WORD) ¦ (S + '_' + S) ¦ S.str.cat(S, sep='-') ¦ S.astype(str) ¦ B.astype(str)
        N.astype(str) ¦ S.where(B) ¦ S.where(B, WORD) ¦ S.mask(B, S) ¦ S.map({'a': 'é', 'b': WORD}) ¦ S.replace('a', WORD)
        S.map({np.nan: 'x', 'a': 'y'}) ¦ S.str.split(',', expand=True)[1] ¦ pd.Series(np.where(B, WORD, np.nan)) ¦ df.t.dt.day_name()
        S.replace({'': None}) ¦ S.replace('', np.nan) ¦ pd.Series(np.where(B, WORD, S)) ¦ pd.cut(N, EDGES, labels=list('xyz')).astype(object)
        pd.Series([W for w in S]) ¦ S.apply(lambda w: W) ¦ S.map(text) ¦ S.apply(text) ¦ N.apply(lambda v: LABEL) ¦ S.map(str.lower, na_action='ignore')""",
    "X": """v ¦ v ¦ v ¦ K
        (X SIGN X) ¦ (X SIGN K) ¦ (X if P else X) ¦ (X if P else K) ¦ (-X) ¦ abs(X) ¦ min(X, X) ¦ max(X, K) ¦ (X or X) ¦ (P and X)
        int(X) ¦ float(X) ¦ round(X) ¦ round(X, 1) ¦ math.floor(X) ¦ (X ** 2) ¦ int(P) ¦ (P + P) ¦ divmod(X, 3)[1] ¦ np.abs(X)
        {1: K, 2: K}.get(X, K) ¦ {1: K, 2: K}.get(X, X) ¦ EDGES[P] ¦ sum(X > edge for edge in EDGES) ¦ scaled(X) ¦ (X if P else np.nan)
        next((at for at, edge in enumerate(EDGES) if X < edge), -1) ¦ sum(1 for edge in EDGES if X >= edge) ¦ np.clip(X, 0, 5)
        bisect.bisect(EDGES, X) ¦ bisect.bisect_left(EDGES, X)""",
    "P": """(v TEST K) ¦ (v TEST K) ¦ pd.isna(v)
        (X TEST X) ¦ (K < X <= K) ¦ (P and P) ¦ (P or P) ¦ (not P) ¦ (not X) ¦ (X in (1, 2, K)) ¦ (X not in {0, 3}) ¦ math.isnan(X)
        (X is None) ¦ isinstance(X, int) ¦ isinstance(X, float) ¦ any(X == k for k in EDGES) ¦ all([P, P]) ¦ (P & P) ¦ np.isnan(X) ¦ (~np.isnan(X))""",
    "LABEL": """WORD ¦ WORD ¦ None
        (LABEL if P else LABEL) ¦ (WORD if P else LABEL) ¦ f'{X}!' ¦ f'{P}' ¦ str(X) ¦ {1: 'é', 2: WORD}.get(X) ¦ ('%s-%d' % (WORD, X))
        f'{X:03d}' ¦ '{}_{}'.format(X, LABEL) ¦ ['no', 'yes'][P]""",
    "W": """w ¦ w ¦ WORD
        W.lower() ¦ W.upper() ¦ W.strip() ¦ W[:2] ¦ W[-1] ¦ W[1:] ¦ (W + W) ¦ f'{W}_{W}' ¦ str(W) ¦ (W if Q else W) ¦ (W or WORD)
        W.replace(WORD, WORD) ¦ W.split(',')[0] ¦ '-'.join(W.split(',')[:2]) ¦ {'a': 'é', 'b': WORD}.get(W, WORD) ¦ (W if Q else None)
        {'a': 'é'}.get(W, W) ¦ (W if Q else np.nan) ¦ (w and W) ¦ re.sub('[ab]', '', W)""",
    "Q": """(w == WORD) ¦ (w is None) ¦ pd.notna(w) ¦ isinstance(w, str) ¦ (not w)
        (W == W) ¦ (W != WORD) ¦ (W is not None) ¦ (Q and Q) ¦ (Q or Q) ¦ (not Q) ¦ (not W) ¦ (WORD in W) ¦ (W in CODES) ¦ W.isdigit()
        W.startswith((WORD, WORD)) ¦ (len(W) TEST POSITIVE) ¦ (W in 'abc') ¦ (W in (None, '')) ¦ isinstance(w, float) ¦ (w != w)
        (re.match('[a-z]+', W) is not None)""",
    "FRAME": "['n', 'tiny', 'f'] ¦ ['mid', 'tiny'] ¦ ['tiny', 'g'] ¦ ['mid', 'g', 's'] ¦ ['tiny', 'mid', 'c'] ¦ ['big', 'tiny']",
    "ROW": """r['tiny'] ¦ r.tiny ¦ r.tiny ¦ K
        (ROW SIGN ROW) ¦ (ROW if ROW TEST ROW else ROW) ¦ max(ROW, ROW) ¦ abs(ROW) ¦ (-ROW) ¦ ((ROW > K) + (ROW > K))""",
    # Statements, in which ⏎ starts a line and → indents it.
    "STEP": """a = N ¦ b = N ¦ e = S ¦ a = N ¦ b = a ¦ a, b = b, N ¦ a, *b = N, N, N⏎b = b[-1] ¦ a = col.copy()
        a[B] = K ¦ a[B] = N ¦ a.loc[B] = K ¦ col[B] = K ¦ a[B] = np.nan ¦ e[B] = WORD ¦ e[B] = None ¦ m = B⏎a[m] = b[m] * 2 ¦ a[B] += K
        a += K ¦ a *= N ¦ b -= a ¦ col /= K ¦ a.fillna(K, inplace=True) ¦ a.clip(0, 5, inplace=True) ¦ a.values[B] = INT
        df['n'] = N ¦ df['f'] += K ¦ df.loc[B, 'f'] = K ¦ df.loc[B, 'z'] = N⏎b = df.z ¦ df = df.fillna({'f': K}) ¦ df['f'][B] = K
        df = df.copy() ¦ df.fillna({'g': K}, inplace=True) ¦ df[['n', 'f']] = df[['f', 'n']] * 2 ¦ df = df.rename(columns={'n': 'f', 'f': 'n'})
        for k in EDGES:⏎→a = a + (N > k) ¦ for k, name in enumerate(['n', 'g']):⏎→if k == INT:⏎→→continue⏎→b = b + df[name]
        k = 0⏎while True:⏎→k += 1⏎→a = a + k⏎→if k > POSITIVE:⏎→→break ¦ if LIMIT TEST K:⏎→a = N⏎else:⏎→b = N
        parts = [N]⏎parts.append(N)⏎a = parts[0] - parts[-1] ¦ def inner(z=a):⏎→return z + b⏎b = N⏎a = inner()
        with np.errstate(all='ignore'):⏎→a = N ¦ pairs = zip(EDGES, EDGES[1:])⏎for _ in range(2):⏎→for low, high in pairs:⏎→→a = a + low""",
    "RESULT": "N ¦ N ¦ N ¦ a ¦ a + b ¦ B ¦ S ¦ S ¦ e ¦ N.values ¦ np.where(B, N, N) ¦ np.log1p(N) ¦ np.sqrt(N.astype(float))",
    "ACT": """v = X ¦ v += X ¦ if P:⏎→return X ¦ if P:⏎→return K ¦ if P:⏎→v = X ¦ if P:⏎→return None ¦ if P:⏎→v = X⏎elif P:⏎→return X⏎else:⏎→v = K
        for at, edge in enumerate(EDGES):⏎→if X < edge:⏎→→return at ¦ if P:⏎→if P:⏎→→return k⏎→v = X ¦ if v == 3:⏎→raise ValueError('three')
        for edge in EDGES:⏎→if P:⏎→→break⏎→v = v + edge⏎else:⏎→v = X ¦ for edge in EDGES:⏎→if P:⏎→→continue⏎→v -= k
        v, k = (X, K) if P else (k, X) ¦ if (z := X) > k:⏎→v = z ¦ k = {1: 2}.get(v)⏎v = v if k is None else k⏎k = 1""",
    "SAY": """w = W ¦ if Q:⏎→return W ¦ if Q:⏎→w = W ¦ if not isinstance(w, str):⏎→return WORD ¦ if w is None:⏎→return None
        for part in (WORD, WORD):⏎→if part in w:⏎→→return part ¦ if pd.isna(w):⏎→w = WORD""",
}  # fmt: skip
PRELUDE = """\
import bisect, math, re
import numpy as np, pandas as pd
LIMIT, EDGES, SCALES, CODES = 3, [-1, 0.5, 2, 5], {'a': 1.5}, {'a': 1, 'ab': 2, '東京': 3}
def scaled(value, by=2, *, shift=1):
    return value * by + shift
def shifter(amount):
    return lambda value: value - amount
shifted = shifter(4)
def floored(column):
    column[column < 0] = 0
    return column
"""
_WORD = re.compile(rf"(?<![\w'])({'|'.join(_GRAMMAR)})(?![\w'])")
_FORMS = {word: [line.strip().split(" ¦ ") for line in forms.splitlines()] for word, forms in _GRAMMAR.items()}


def _expanded(rng, text, depth):
    def one(match):
        lines = _FORMS[match[0]]
        is_statement = match[0] in ("STEP", "ACT", "SAY")
        ends = not is_statement and (depth <= 0 or rng.random() < 0.2)
        form = rng.choice(lines[0] if ends else [form for line in lines for form in line])
        # Before 3.12, an f-string cannot hold its own quotes.
        if form.startswith("f'"):
            return _expanded(rng, form.replace("'", '"""'), 0)
        return _expanded(rng, form, depth - (not is_statement and match[0] != "RESULT"))

    return _WORD.sub(one, text)


def source(seed):
    """Of a function of a column and the DataFrame, named `f`, with helpers of its own."""
    rng = random.Random(seed)

    def body(statement, last, most):
        lines = [*[statement] * rng.randrange(most + 1), f"return {last}"]
        text = "⏎".join(_expanded(rng, line, rng.choice([1, 1, 2])) for line in lines)
        return "    " + text.replace("⏎", "\n    ").replace("→", "    ") + "\n"

    start = _expanded(rng, "    a, b, e = col, df[NUMERIC], df.s\n", 0)
    text = (
        "def f(col, df):\n" + start + body("STEP", rng.choice(["RESULT"] * 5 + ["N.apply(number)", "S.map(text)"]), 3)
    )
    helpers = {
        "number": "def number(v, k=2):\n" + body("ACT", "X", 3),
        "text": "def text(w):\n" + body("SAY", "W", 2),
        "measure": "def measure(w):\n" + _expanded(rng, "    return len(W) if Q else CODES.get(W, K)\n", 1),
    }
    return "".join(helper for name, helper in helpers.items() if re.search(rf"\({name}\b", text)) + text


def own_column(seed):
    return ("f", "n", "g", "big", "tiny", "mid", "f", "n")[seed % 8]
