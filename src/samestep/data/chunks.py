"""Encode documents of any length in parallel pieces, with the ids of encoding each one whole.

No kind of place is safe to cut for every tokenizer: some add a prefix to each input, some merge across
spaces, some group digits. So `boundaries` asks the tokenizer itself for a place, a piece is encoded behind a
little of the text before it, its context, and every seam is checked:

1. the context's own ids start the ids of context + piece, so the piece changes nothing before the cut;
2. the later half of the context's ids end the previous piece's ids, so by the cut the tokenizer has
   forgotten where its input started.

Where either fails, the two pieces are joined and encoded as one.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from samestep.data.boundaries import Piece, check_uncut, split
from samestep.data.tokenizer import LibraryTokenizer
from samestep.errors import UsageError

# The library needs some hundred bytes for each byte of text while it works, so these bound the memory.
BATCH_BYTES = 1 << 20
BATCH_PIECES = 1 << 13


def encode(
    tokenizer: LibraryTokenizer, documents: Iterable[Iterable[str]]
) -> Iterator[tuple[np.ndarray, bool]]:
    """Yield runs of ids, each with whether it ends its document."""
    # The last piece's ids wait for the seam after it. They start with `skip` ids of its context.
    held: list[str] = []
    ids, skip, size, encoded_size = np.empty(0, np.uint32), 0, 0, 0
    for piece, context_ids, piece_ids in _encoded(tokenizer, split(tokenizer, documents)):
        if not held or (size == encoded_size and _seam_holds(ids, context_ids, piece_ids)):
            if held:
                yield ids[skip:], False
            held, ids, skip = [piece.context, piece.text], piece_ids, len(context_ids)
            size = encoded_size = len(piece.text)
        else:
            held.append(piece.text)
            size += len(piece.text)
            check_uncut(size)
            # Waiting until the text has grown by half keeps the work linear if seams go on failing.
            if piece.last or 2 * size >= 3 * encoded_size:
                before, ids, encoded_size = ids[:skip], tokenizer.encode_array("".join(held)), size
                if not np.array_equal(ids[:skip], before):
                    raise UsageError(
                        "this tokenizer's ids depend on text thousands of characters further on, so it "
                        "cannot encode a long document in pieces. Split the corpus into shorter documents."
                    )
        if piece.last:
            yield ids[skip:], True
            held = []


def _seam_holds(previous: np.ndarray, context: np.ndarray, piece: np.ndarray) -> bool:
    half = len(context) // 2
    return (
        half > 0
        and np.array_equal(piece[: len(context)], context)
        and np.array_equal(previous[-half:], context[-half:])
    )


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text.encode())
        if size >= BATCH_BYTES or len(batch) >= BATCH_PIECES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encoded(
    tokenizer: LibraryTokenizer, pieces: Iterable[Piece]
) -> Iterator[tuple[Piece, np.ndarray, np.ndarray]]:
    """Each piece with the ids of its context, and of its context and text together."""

    def work(batch: list[Piece]) -> list[tuple[Piece, np.ndarray, np.ndarray]]:
        texts = (text for p in batch for text in (p.context, p.context + p.text) if text)
        ids, nothing = iter(tokenizer.encode_batch(list(texts))), np.empty(0, np.uint32)
        return [(p, next(ids) if p.context else nothing, next(ids)) for p in batch]

    # Two batches are under way while this thread reads and writes, so the cores never wait for it.
    with ThreadPoolExecutor(2) as pool:
        pending: list[Future[list[tuple[Piece, np.ndarray, np.ndarray]]]] = []
        for batch in _batches(pieces):
            pending.append(pool.submit(work, batch))
            if len(pending) > 2:
                yield from pending.pop(0).result()
        for future in pending:
            yield from future.result()
