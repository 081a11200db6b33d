"""Run by `benchmarks.ties` under one version of knn_pg. It times each Python expression that arrives on stdin."""

import json
import sys
import time

import numpy as np
import psycopg

import knn_pg


def main():
    connection = psycopg.connect(sys.argv[1], autocommit=True)
    db = knn_pg.connect(sys.argv[1])
    names = {"np": np, "sql": connection, "db": db}
    for line in sys.stdin:
        code = compile(json.loads(line), "<request>", "eval")
        started = time.perf_counter()
        result = eval(code, names)
        seconds = time.perf_counter() - started
        print(json.dumps([seconds, result], default=lambda value: getattr(value, "tolist", str)()), flush=True)


if __name__ == "__main__":
    main()
