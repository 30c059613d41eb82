"""Matrix products."""

import string

from fedort.graph.builder import Value, op
from fedort.graph.nodes import inputs_of
from fedort.preparation.gradients.backward import Step, rule
from fedort.preparation.tracing.shapes import identity_matrix, reshape_like, shape_of, size_of, unbroadcast
from fedort.preparation.tracing.trace import rank, seen_sizes


@rule("Gemm")
def gemm(s: Step) -> list[Value | None]:
    a, b, c = inputs_of(s.node, 3)
    flip_a, flip_b, alpha, beta = s("transA", 0), s("transB", 0), s("alpha", 1.0), s("beta", 1.0)

    def product(left: Value, right: Value, flip_left: int, flip_right: int) -> Value:
        return op.Gemm(left, right, transA=flip_left, transB=flip_right, alpha=alpha)

    return [
        product(b, s.g, flip_b, 1) if flip_a else product(s.g, b, 0, 1 - flip_b),
        product(s.g, a, 1, flip_a) if flip_b else product(a, s.g, 1 - flip_a, 0),
        None if c is None else unbroadcast(s.g if beta == 1 else s.g * beta, c, s.y),
    ]


@rule("MatMul")
def matmul(s: Step) -> list[Value]:
    a, b = s.node.inputs
    if rank(b) == 2 and rank(a) >= 2:  # a layer's weight: one large product beats a sum of small ones
        rows, gradient_rows = op.Flatten(a, axis=-1), op.Flatten(s.g, axis=-1)
        return [reshape_like(op.Gemm(gradient_rows, b, transB=1), a), op.Gemm(rows, gradient_rows, transA=1)]
    if min(rank(a), rank(b)) == 1:
        left, right = "j" if rank(a) == 1 else "...ij", "j" if rank(b) == 1 else "...jk"
        result = "..." * (rank(s.y) > 0) + "i" * (rank(a) > 1) + "k" * (rank(b) > 1)
        return _contraction(s, f"{left},{right}->{result}")
    return [
        unbroadcast(op.MatMul(s.g, _transposed(b)), a, s.y, except_last=2),
        unbroadcast(op.MatMul(_transposed(a), s.g), b, s.y, except_last=2),
    ]


@rule("Einsum")
def einsum(s: Step) -> list[Value]:
    return _contraction(s, s("equation"))


def _transposed(x: Value) -> Value:
    *batch, rows, columns = range(rank(x))
    return op.Transpose(x, perm=[*batch, columns, rows])


def _contraction(s: Step, equation: str) -> list[Value]:
    """The gradients of an Einsum: the same sum, with the output's gradient in each operand's place."""
    *terms, result = _spell_out(equation, [rank(x) for x in s.node.inputs])
    wide = {
        letter
        for x, term in zip(s.node.inputs, terms, strict=True)
        for letter, size in zip(term, seen_sizes(x), strict=True)
        if size != 1
    }
    gradients = []
    for at, (x, term) in enumerate(zip(s.node.inputs, terms, strict=True)):
        factors = [
            (s.g, result),
            *(pair for i, pair in enumerate(zip(s.node.inputs, terms, strict=True)) if i != at),
        ]
        spare = (letter for letter in string.ascii_lowercase if letter not in "".join(terms))
        kept, absent = "", []
        for axis, letter in enumerate(term):
            if letter in term[:axis]:  # a diagonal
                kept += next(spare)
                factors.append((identity_matrix(size_of(x, axis)), letter + kept[-1]))
            elif seen_sizes(x)[axis] == 1 and letter in wide:  # broadcast, so summed over
                absent.append(axis)
            elif term.count(letter) == 1 and all(letter not in other for _, other in factors):
                absent.append(axis)  # only this operand has it, so the gradient is the same all along it
            else:
                kept += letter
        gradient = op.Einsum(*(f for f, _ in factors), equation=f"{','.join(t for _, t in factors)}->{kept}")
        gradients.append(op.Expand(op.Unsqueeze(gradient, absent) if absent else gradient, shape_of(x)))
    return gradients


def _spell_out(equation: str, ranks: list[int]) -> list[str]:
    """The operands' terms and the result's, in lower-case letters and without ellipses."""
    left, arrow, result = equation.replace(" ", "").replace("...", ".").partition("->")
    if not arrow:
        result = "." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    terms = left.split(",")
    letters = dict(zip(dict.fromkeys(filter(str.isalpha, left)), string.ascii_lowercase, strict=False))
    widths = [axes - len(term.replace(".", "")) for term, axes in zip(terms, ranks, strict=True)]
    batch = string.ascii_lowercase[len(letters) :][: max(widths)]
    return [
        "".join(letters.get(c) or batch[len(batch) - width :] for c in term)
        for term, width in zip([*terms, result], [*widths, len(batch)], strict=True)
    ]
