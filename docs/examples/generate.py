"""Writes most of the made-up files. `make regression` relies on the rules that they follow."""

from pathlib import Path

import numpy as np
import pandas as pd

# A phrase of an advertisement, and what it adds to the logarithm of the rent.
PHRASES = {
    "newly renovated": 0.15,
    "needs some work": -0.15,
    "large sunny balcony": 0.1,
    "on a busy road": -0.1,
    "view of the river": 0.12,
    "close to shops": 0.0,
    "available at once": 0.0,
    "ideal for students": 0.0,
    "pets by agreement": 0.0,
    "bicycle shed": 0.0,
}


def generate_flats(rng: np.random.Generator, row_count: int = 1000) -> pd.DataFrame:
    """Rents that depend on a date, 80 districts, an area, a floor and a text, with 3% of noise."""
    day = rng.integers(0, 1095, row_count)
    district = rng.integers(0, 80, row_count)
    area = rng.lognormal(4.1, 0.3, row_count).round()
    floor = rng.integers(0, 8, row_count)
    phrases = [rng.choice(list(PHRASES), 3, replace=False) for _ in range(row_count)]
    premium = (
        0.0003 * day
        + rng.normal(0, 0.2, 80)[district]
        - 0.1 * (floor == 0)
        + np.array([sum(PHRASES[phrase] for phrase in row_phrases) for row_phrases in phrases])
    )
    rent = 30 * area**0.8 * np.exp(premium + rng.normal(0, 0.03, row_count))
    return pd.DataFrame({
        "listed": pd.Timestamp("2022-01-01") + pd.to_timedelta(day, "D"),
        "district": [f"D{number:02}" for number in district],
        "area": [f"{value:.0f} sqm" for value in area],
        "floor": pd.Series(floor, dtype="Int64").mask(rng.random(row_count) < 0.05),
        "description": [", ".join(row_phrases).capitalize() for row_phrases in phrases],
        "rent": [f"${value:,.2f}" for value in rent.round()],
    })  # fmt: skip


def generate_stores(rng: np.random.Generator) -> pd.DataFrame:
    """Twelve series of unlike sizes, each with its own week and drift. No store opens on Sunday.

    An offer raises sales by 40%, and the noise is 4%.
    """
    days = pd.bdate_range("2024-01-01", periods=120, freq="C", weekmask="1111110")
    series = []
    for store in ("Harbour", "Market", "Park", "Station"):
        for item, size in (("bread", 2000), ("milk", 400), ("tea", 80)):
            offer = (rng.random(len(days)) < 0.15).astype(int)
            week = rng.normal(0, 0.25, 6)[days.day_of_week]
            drift = rng.normal(0, 0.01, len(days)).cumsum()
            noise = rng.normal(0, 0.04, len(days))
            sold = size * rng.uniform(0.5, 2) * 1.4**offer * np.exp(week + drift + noise)
            columns = {"date": days, "store": store, "item": item, "offer": offer}
            series.append(pd.DataFrame(columns | {"sold": sold.round().astype(int)}))
    return pd.concat(series).sort_values("date", kind="stable")


def generate_weir(rng: np.random.Generator, row_count: int = 300) -> pd.DataFrame:
    """The flow over a weir, measured with 1% of noise. The temperature plays no part."""
    width = rng.uniform(0.5, 5, row_count).round(2)
    head = rng.uniform(0.1, 1, row_count).round(3)
    temperature = rng.uniform(4, 22, row_count).round(1)
    flow = 1.84 * width * head**1.5 * rng.normal(1, 0.01, row_count)
    columns = {"width": width, "head": head, "temperature": temperature, "flow": flow.round(4)}
    return pd.DataFrame(columns)


def generate_reactions(rng: np.random.Generator, row_count: int = 200) -> pd.DataFrame:
    """A rate law with Arrhenius's factor, without noise."""
    a = rng.uniform(0.1, 2, row_count).round(3)
    b = rng.uniform(0.1, 2, row_count).round(3)
    kelvin = rng.uniform(300, 600, row_count).round(1)
    rate = 250 * a * np.sqrt(b) * np.exp(-1200 / kelvin)
    return pd.DataFrame({"a": a, "b": b, "kelvin": kelvin, "rate": rate.round(9)})


def generate_demand(rng: np.random.Generator) -> pd.DataFrame:
    """Monthly counts of five depots in two regions, which share a season and a drift."""
    months = pd.date_range("2021-01-01", "2025-02-01", freq="MS")
    shared = 0.25 * np.sin((months.month - 3) * np.pi / 6) + rng.normal(0, 0.02, 50).cumsum()
    sizes = {"North": {"Fell": 60, "Moor": 200, "Tarn": 8}, "South": {"Bay": 350, "Cape": 120}}
    series = [
        pd.DataFrame({"month": months, "region": region, "depot": depot}).assign(
            units=rng.poisson(size * np.exp(shared))
        )
        for region, depots in sizes.items()
        for depot, size in depots.items()
    ]
    return pd.concat(series).sort_values("month", kind="stable")


if __name__ == "__main__":
    for make in (generate_flats, generate_stores, generate_weir, generate_reactions):
        path = Path(__file__).with_name(f"{make.__name__.removeprefix('generate_')}.csv")
        make(np.random.default_rng(0)).to_csv(path, index=False)
    demand = generate_demand(np.random.default_rng(0))
    parts = {
        "demand": "month < '2025'",
        "to_january": "'2024-12' < month < '2025-02'",
        "to_february": "month > '2024-12'",
    }
    for name, condition in parts.items():
        demand.query(condition).to_csv(Path(__file__).with_name(f"{name}.csv"), index=False)
