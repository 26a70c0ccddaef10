#!/bin/sh
# Succeeds once the server is ready.
curl --fail --silent --noproxy '*' "${OPENAI_BASE_URL:-http://127.0.0.1:8000/v1}/models"
