"""Recall@10 from the codes alone. Bytes count all that is kept for each vector but its id."""

import faiss

import meanbit
from benchmarks.common import table
from benchmarks.peers_indexes import Rabitqlib, Turbovec
from benchmarks.speed_calls import seconds, shown
from meanbit.core.arrays.exact import recall, top_k


def ours(dataset, codec="allocated", size=None, queries=False):
    known = dataset.known if queries else None
    space = meanbit.fit(
        dataset.sample, scores="original", codec=codec, code_bytes=size, queries=known
    )
    found = top_k(space.score_codes(dataset.queries, space.encode(dataset.corpus)), 10)
    return recall(dataset.truth, found), space.code_bytes, space.nbytes


def faiss_peer(dataset, pattern):
    dim, lists = dataset.corpus.shape[1], min(1024, len(dataset.sample) // 20)
    index = faiss.index_factory(dim, pattern.format(d=dim, m=dim // 8, n=dim // 4, lists=lists))
    if pattern.startswith("OPQ"):
        faiss.downcast_VectorTransform(index.chain.at(0)).niter = 12
    if inverted := faiss.try_extract_index_ivf(index):
        inverted.nprobe, inverted.cp.min_points_per_centroid = lists, 1
    index.train(dataset.sample)
    shared = faiss.serialize_index(index).nbytes
    index.add(dataset.corpus)
    found = index.search(dataset.queries, 10)[1]
    return recall(dataset.truth, found), index.sa_code_size(), shared


def rabitqlib_peer(dataset):
    lists = min(512, len(dataset.sample) // 39)
    peer = Rabitqlib(dataset, lists, 1)
    found = peer.index.search(dataset.queries, 10, lists, high_accuracy=True)[0]
    dim = dataset.corpus.shape[1]
    return recall(dataset.truth, found), dim // 8 + 12, lists * dim * 4


def turbovec_peer(dataset):
    found = Turbovec(dataset).index.search(dataset.queries, 10)[1]
    return recall(dataset.truth, found), dataset.corpus.shape[1] // 4 + 4, 0


def qdrant_peer(dataset, kind):
    from benchmarks.qdrant import native_recall

    return native_recall(dataset, kind), dataset.corpus.shape[1] // 8 + 4 * (kind != "binary"), 0


def bytes_to_match(dataset, wanted):
    """The smallest size from which `allocated` stays at or above a recall."""
    size = dataset.corpus.shape[1] // 8
    while size > 4 and ours(dataset, size=size - 2, queries=True)[0] >= wanted:
        size -= 2
    return size


def report_lengths(datasets):
    """An Index with no vectors, beside one that keeps them in bytes. Both scan every code."""
    dim, rows = datasets[0].corpus.shape[1], []
    for size, rescore in *((dim * bits // 8, None) for bits in (1, 2, 4, 8)), (dim // 8, "int8"):
        row = [size, size + (dim + 8) * bool(rescore), rescore or "none"]
        for data in datasets:
            space = meanbit.fit(data.sample, scores="original", code_bytes=size, queries=data.known)
            index = meanbit.Index(space, rescore, threads=1)
            index.add(data.corpus)
            found = recall(data.truth, index.search(data.queries)[1])
            row.append(f"{found:.3f} in {shown(seconds(index.search, data.queries))}")
        rows.append(row)
    table(["Code, B", "Disk, B", "Rescoring", *(data.name for data in datasets)], rows)


def report(datasets):
    half = (datasets[0].corpus.shape[1] // 8 + 8) // 2
    contenders = {
        "`allocated`, given queries": lambda d: ours(d, queries=True),
        "`allocated`": ours,
        "`allocated`, half of RaBitQ's bytes, given queries": lambda d: ours(
            d, size=half, queries=True
        ),
        "`rotated`, given queries": lambda d: ours(d, "rotated", queries=True),
        "`binary-centred`": lambda d: ours(d, "binary-centred"),
        "`binary`": lambda d: ours(d, "binary"),
        "FAISS RaBitQ": lambda d: faiss_peer(d, "RR{d},RaBitQ"),
        "FAISS IVF RaBitQ, all lists": lambda d: faiss_peer(d, "RR{d},IVF{lists},RaBitQ"),
        "FAISS EDEN": lambda d: faiss_peer(d, "RR{d},EDEN"),
        "FAISS IVF EDEN, all lists": lambda d: faiss_peer(d, "RR{d},IVF{lists},EDEN"),
        "FAISS OPQ": lambda d: faiss_peer(d, "OPQ{m},PQ{m}np"),
        "FAISS IVF OPQ, all lists": lambda d: faiss_peer(d, "OPQ{m},IVF{lists},PQ{m}np"),
        "FAISS 4-bit PQ": lambda d: faiss_peer(d, "RR{d},PQ{n}x4np"),
        "rabitqlib, all lists": rabitqlib_peer,
        "turbovec, 2 bits": turbovec_peer,
        "Qdrant binary, 8-bit query": lambda d: qdrant_peer(d, "binary"),
        "Qdrant TurboQuant, 1 bit": lambda d: qdrant_peer(d, "turboquant"),
    }
    results = {name: [run(dataset) for dataset in datasets] for name, run in contenders.items()}
    names = [dataset.name for dataset in datasets]
    table(
        ["code", "bytes", "shared, kB", *names],
        [
            [
                name,
                row[0][1],
                f"{max(r[2] for r in row) / 1000:,.0f}",
                *(f"{r[0]:.3f}" for r in row),
            ]
            for name, row in results.items()
        ],
    )
    print()
    rows = []
    for name in ("FAISS RaBitQ", "FAISS IVF RaBitQ, all lists", "FAISS IVF EDEN, all lists"):
        sizes = (bytes_to_match(d, r[0]) for d, r in zip(datasets, results[name], strict=True))
        rows.append([f"{name} ({results[name][0][1]} B)", *sizes])
    table(["bytes that `allocated` needs to match", *names], rows)
