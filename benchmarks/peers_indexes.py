"""Each contender behind one face: `searcher(depth, probes, threads)` gives exact top tens."""

import os
import tempfile

import faiss
import numpy as np

import meanbit
from meanbit.core.arrays.parallel import cores


def training_rows(dataset, lists):
    """The protocol's sample, or as many more rows as a peer's k-means asks for."""
    if 39 * lists <= len(dataset.sample):
        return dataset.sample
    return dataset.corpus[np.random.default_rng(0).permutation(len(dataset.corpus))[: 39 * lists]]


def rescored(corpus, queries, found):
    """Exact rescoring in FAISS's compiled loop, for peers that bring none."""
    found = np.ascontiguousarray(found, np.int64)
    scores = np.empty(found.shape, np.float32)
    pointers = map(faiss.swig_ptr, (scores, queries, corpus, found))
    faiss.fvec_inner_products_by_idx(*pointers, corpus.shape[1], *found.shape)
    return np.take_along_axis(found, np.argsort(-scores, 1)[:, :10], 1)


def ladder(low, high, ratio=1.15):
    steps = int(np.log(high / low) / np.log(ratio)) + 2
    return sorted({round(value) for value in np.geomspace(low, high, steps)})


class Meanbit:
    def __init__(self, dataset, copies=1):
        self.name = "meanbit" + ", two copies" * (copies > 1)
        space = meanbit.fit(dataset.sample, scores="original", queries=dataset.known)
        self.index = meanbit.Index(space, copies=copies)
        self.index.add(dataset.corpus)
        self.index.tune(0.95, dataset.known)
        self.probes = np.geomspace(0.0005, 1, 72).tolist()

    @property
    def nbytes(self):
        return self.index.nbytes + self.index.space.nbytes

    def searcher(self, depth, probes, threads):
        index = self.index
        index.threads = threads
        return lambda queries: index.search(queries, 10, candidates=depth, probed_share=probes)[1]


class Faiss:
    def __init__(self, dataset, name, lists=0):
        self.name = name
        self.base = faiss.index_factory(dataset.corpus.shape[1], name, faiss.METRIC_L2)
        if name.startswith("OPQ"):
            # Its default learns the rotation for 8-bit codes, which suits 4-bit ones less.
            self.quantizer = faiss.ProductQuantizer(self.base.d, self.base.d // 4, 4)
            rotation = faiss.downcast_VectorTransform(self.base.chain.at(0))
            rotation.pq, rotation.niter, rotation.niter_pq_0 = self.quantizer, 8, 10
        self.index = faiss.IndexRefineFlat(self.base)
        self.index.train(training_rows(dataset, lists))
        self.index.add(dataset.corpus)
        self.probes = ladder(2, lists) if lists else [0]

    @property
    def nbytes(self):
        return faiss.serialize_index(self.base).nbytes

    def searcher(self, depth, probes, threads):
        faiss.omp_set_num_threads(threads)
        self.index.k_factor = (depth + 0.5) / 10
        if probes:
            faiss.extract_index_ivf(self.base).nprobe = probes
        return lambda queries: self.index.search(queries, 10)[1]


class Hnsw:
    name = "HNSW32,Flat"
    depths = (10,)

    def __init__(self, dataset):
        self.index = faiss.IndexHNSWFlat(dataset.corpus.shape[1], 32, faiss.METRIC_INNER_PRODUCT)
        self.index.hnsw.efConstruction = 100
        self.index.add(dataset.corpus)
        self.probes = ladder(10, 2000)

    @property
    def nbytes(self):
        return faiss.serialize_index(self.index).nbytes

    def searcher(self, depth, probes, threads):
        faiss.omp_set_num_threads(threads)
        self.index.hnsw.efSearch = probes
        return lambda queries: self.index.search(queries, 10)[1]


class Rabitqlib:
    """One-bit codes. With `bits=32` it also holds the floats, and rescores by its error bounds."""

    def __init__(self, dataset, lists, bits):
        import rabitqlib

        self.name = f"rabitqlib IVF{lists}" + (", own rescoring" if bits == 32 else "")
        self.corpus, self.bits = dataset.corpus, bits
        self.index = rabitqlib.IvfIndex(self.corpus.shape[1], lists, nbits=bits, seed=0)
        self.index.train(training_rows(dataset, lists))
        self.index.add(self.corpus)
        self.probes = ladder(2, lists)
        if bits == 32:
            self.depths = (10, 15, 25)

    @property
    def nbytes(self):
        with tempfile.TemporaryDirectory() as folder:
            self.index.save(f"{folder}/index")
            return os.path.getsize(f"{folder}/index") - (self.bits == 32) * self.corpus.nbytes

    def searcher(self, depth, probes, threads):
        faiss.omp_set_num_threads(1)

        def search(queries):
            found = self.index.search(queries, depth, probes, num_threads=threads)[0]
            return found[:, :10] if self.bits == 32 else rescored(self.corpus, queries, found)

        return search


class Turbovec:
    """Two bits a dimension, its least. Its threads are fixed when the process starts."""

    name = "turbovec, 2 bits"
    probes = (0,)

    def __init__(self, dataset):
        import turbovec

        self.corpus = dataset.corpus
        self.index = turbovec.TurboQuantIndex(self.corpus.shape[1], 2)
        self.index.calibrate(dataset.sample)
        self.index.add(self.corpus)
        self.index.prepare()

    @property
    def nbytes(self):
        return len(self.index.to_bytes())

    def searcher(self, depth, probes, threads):
        faiss.omp_set_num_threads(1)
        return lambda queries: rescored(self.corpus, queries, self.index.search(queries, depth)[1])


class SymphonyQG:
    """A graph. `centred` vectors are compared by distance, which ranks unit vectors the same."""

    depths = (10,)
    probes = ladder(10, 3000)

    def __init__(self, dataset, bits, centred):
        import rabitqlib

        self.name = f"SymphonyQG, {bits}-bit" + ", centred" * centred
        self.mean = dataset.sample.mean(0) if centred else None
        metric, rows = "l2" if centred else "ip", dataset.corpus
        self.index = rabitqlib.SymqgIndex(rows.shape[1], nbits=bits, metric=metric, seed=0)
        self.index.add(rows - self.mean if centred else rows, num_threads=cores())

    @property
    def nbytes(self):
        with tempfile.TemporaryDirectory() as folder:
            self.index.save(f"{folder}/index")
            return os.path.getsize(f"{folder}/index")

    def searcher(self, depth, probes, threads):
        def search(queries):
            asked = queries if self.mean is None else queries - self.mean
            return self.index.search(asked, 10, probes, num_threads=threads)[0]

        return search


class Scann:
    name, nbytes = "ScaNN with SOAR", None

    def __init__(self, dataset):
        import scann

        rows, lists = dataset.corpus, int(2 * len(dataset.corpus) ** 0.5)
        soar = {"soar_lambda": 1.5, "overretrieve_factor": 2.0}
        builder = scann.scann_ops_pybind.builder(rows, 10, "dot_product")
        builder.tree(lists, 10, training_sample_size=min(len(rows), 250_000), **soar)
        self.index = builder.score_ah(2, anisotropic_quantization_threshold=0.2).reorder(99).build()
        self.probes = ladder(2, lists)

    def searcher(self, depth, probes, threads):
        def search(queries):
            if len(queries) == 1:
                return self.index.search(queries[0], 10, depth, probes)[0]
            many = self.index.search_batched_parallel if threads > 1 else self.index.search_batched
            return many(queries, 10, depth, probes)[0]

        return search


class Lorann:
    nbytes = None

    def __init__(self, dataset, dim):
        import lorann

        rows, lists = dataset.corpus, int(2 * len(dataset.corpus) ** 0.5)
        self.name = f"LoRANN, {dim or rows.shape[1]} dimensions"
        self.index = lorann.LorannIndex(rows, lists, dim, train_size=5 if lists < 1400 else 3)
        self.index.build(n_threads=cores())
        self.probes = ladder(2, lists)

    def searcher(self, depth, probes, threads):
        return lambda queries: self.index.search(queries, 10, probes, depth, n_threads=threads)
