"""Group the clips of one recording by voice, with average-linkage clustering of their speaker embeddings.

For embeddings of unit length, the mean cosine similarity between two groups is the dot product of their means.
"""

import numpy as np
from numpy.typing import NDArray

BLOCK_CLIPS = 500  # Clustering takes memory for each pair of clips, so a long recording is clustered in blocks.


def group_by_voice(embeddings: NDArray[np.float32], min_similarity: float) -> list[int]:
    """Return each clip's group. The groups are numbered from 0, in the order in which they are first heard.

    Two groups are joined if the mean cosine similarity between their clips is at least `min_similarity`.
    """
    groups = np.zeros(len(embeddings), np.int64)
    means: list[NDArray[np.float32]] = []  # of each group's embeddings
    for block_start in range(0, len(embeddings), BLOCK_CLIPS):
        block = slice(block_start, block_start + BLOCK_CLIPS)
        clusters = _cluster(embeddings[block], min_similarity)
        earlier_means = np.array(means).reshape(len(means), embeddings.shape[1])
        group_count = len(means)
        # Each cluster joins the most similar group of the earlier blocks, or else starts a new group.
        for cluster in dict.fromkeys(clusters.tolist()):
            is_member = clusters == cluster
            similarities = earlier_means @ embeddings[block][is_member].mean(axis=0)
            if similarities.max(initial=-np.inf) >= min_similarity:
                groups[block][is_member] = similarities.argmax()
            else:
                groups[block][is_member] = group_count
                group_count += 1
        so_far = slice(block.stop)
        means = [embeddings[so_far][groups[so_far] == group].mean(axis=0) for group in range(group_count)]
    return list(groups.tolist())


def _cluster(embeddings: NDArray[np.float32], min_similarity: float) -> NDArray[np.int64]:
    from scipy.cluster.hierarchy import fcluster, linkage  # imported late, because that is slow

    if len(embeddings) == 1:
        return np.zeros(1, np.int64)
    tree = linkage(embeddings, method="average", metric="cosine")
    return np.asarray(fcluster(tree, 1 - min_similarity, criterion="distance"), np.int64)
