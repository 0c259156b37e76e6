"""Keys, certificates and queue states for the tests of review."""

from tests.support.certified import make_certificate


def create_key(http, role, **fields):
    body = {"name": role, "role": role, **fields}
    return http.post("/v1/admin/keys", json=body).raise_for_status().json()


def clear_queue(http):
    """Label every queued image `unknown`."""
    while cases := http.get("/v1/reviews").json()["cases"]:
        for case in cases:
            subgroups = dict.fromkeys(case["subgroup_columns"], "unlisted")
            body = {"id": case["id"], "label": "unknown", "subgroups": subgroups}
            http.post("/v1/feedback", json=body).raise_for_status()


def build_subgroup_fields(**values_by_column):
    """Arguments of `make_certificate` for a policy that is certified in these subgroups."""
    # Its own data and a high threshold, so that it inherits no earlier test's suspension.
    document = make_certificate("0" * 64, threshold=0.96).model_dump(mode="json")
    policy = document["policies"]["default"]
    policy["subgroups"] = {
        f"{column}={value}": policy["counts"]
        for column, values in values_by_column.items()
        for value in values
    }
    data = document["data"] | {"hash": "f" * 64, "subgroup_columns": list(values_by_column)}
    return {"policies": {"default": policy}, "data": data}
