"""Waits until a new S3 server can store an object in a bucket, which it makes. Usage: make_bucket.py NAME"""

import sys
import time

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

PATIENCE_S = 120

bucket, deadline = sys.argv[1], time.monotonic() + PATIENCE_S
config = Config(
    connect_timeout=2, retries={"total_max_attempts": 1}, request_checksum_calculation="when_required"
)
client = boto3.client("s3", config=config)
while True:
    try:
        if bucket not in [known["Name"] for known in client.list_buckets().get("Buckets", [])]:
            client.create_bucket(Bucket=bucket)
        client.put_object(Bucket=bucket, Key="writable", Body=b"yes")
        client.delete_object(Bucket=bucket, Key="writable")
        break
    except (BotoCoreError, ClientError) as error:
        if time.monotonic() > deadline:
            sys.exit(f"The bucket {bucket} could not be made in {PATIENCE_S} s: {error}")
        time.sleep(0.5)
