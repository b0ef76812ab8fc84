import asyncio

from export_cases import LINE, create_tree_case

from evorun.serving.table_service import MAX_BATCH_ROWS, TableService


class FailingPredictor:
    """Doubles the first feature, and fails on a batch in which it is 3."""

    def __init__(self):
        self.batch_sizes = []

    def predict(self, x):
        self.batch_sizes.append(len(x))
        if (x[:, 0] == 3).any():
            raise ArithmeticError
        return 2 * x[:, :1]


def test_concurrent_records_share_a_batch_and_fail_alone():
    service = TableService(create_tree_case([LINE])[0])
    service.predictor = predictor = FailingPredictor()
    values = [2.0] * MAX_BATCH_ROWS + [4.0, 3.0, 5.0]

    async def predict_all():
        calls = (service.predict_record({"a": value, "b": 2, "c": 2}) for value in values)
        return await asyncio.gather(*calls, return_exceptions=True)

    *_, before, failed, after = asyncio.run(predict_all())
    assert isinstance(failed, ArithmeticError)
    assert [result["predictions"][0]["prediction"] for result in (before, after)] == [8, 10]
    assert predictor.batch_sizes == [MAX_BATCH_ROWS, 3, 1, 1, 1]
