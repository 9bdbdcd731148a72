from sharpserve.evaluation.tasks.question import Question, assign_cluster_ids


def test_questions_that_share_a_text_or_a_context_are_one_cluster():
    pairs = [("Who?", "A"), ("Why?", "B"), ("who", "C"), ("When?", "C"), ("How?", ""), ("Where?", "")]
    cluster_ids = assign_cluster_ids(
        [Question(text, ("x",), context=context) for text, context in pairs]
    ).tolist()
    assert cluster_ids[0] == cluster_ids[2] == cluster_ids[3]
    assert sorted(set(cluster_ids)) == [0, 1, 2, 3]
