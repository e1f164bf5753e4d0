# Written by gen-ensemble. Change the spec and build again, rather than editing this file.
#
# Submit the folder that holds the spec and its artifacts:
#   gcloud builds submit --config PATH/TO/cloudbuild.yaml .
# To deploy too, add: --substitutions=_DEPLOY=true,_BUCKET=gs://BUCKET/PREFIX
substitutions:
  _REGION: us-central1
  _ARTIFACT_REPOSITORY: gen-ensemble
  _DEPLOY: "false"
  _BUCKET: ""
  # More flags for `gen-ensemble deploy vertex`.
  _DEPLOY_FLAGS: ""
  # Where pip finds gen-ensemble, if not in the submitted folder: a path, or a git+https:// URL.
  _GEN_ENSEMBLE: ""

options:
  logging: CLOUD_LOGGING_ONLY
  machineType: E2_HIGHCPU_8
  diskSizeGb: 200
  # No step names a substitution, which a strict build may take for their being unused.
  substitutionOption: ALLOW_LOOSE
  # Scripts are not substituted, so they read these from the environment.
  env:
    - PROJECT=$PROJECT_ID
    - REGION=$_REGION
    - ARTIFACT_REPOSITORY=$_ARTIFACT_REPOSITORY
    - IMAGE=${_REGION}-docker.pkg.dev/${PROJECT_ID}/${_ARTIFACT_REPOSITORY}/deepfm:${BUILD_ID}
    - DEPLOY=$_DEPLOY
    - BUCKET=$_BUCKET
    - DEPLOY_FLAGS=$_DEPLOY_FLAGS
    - GEN_ENSEMBLE=$_GEN_ENSEMBLE

timeout: 7200s

steps:
  - id: install
    name: python:3.11
    script: |
      #!/usr/bin/env bash
      set -euo pipefail
      from=$GEN_ENSEMBLE
      if [[ -z $from && -d generator/gen_ensemble ]]; then from=.; fi
      if [[ -z $from ]]; then from=$(find . -name 'gen_ensemble-*.whl' | sort -V | tail -n 1); fi
      if [[ -z $from ]]; then
        echo "gen-ensemble is not on PyPI, and the submitted folder lacks the build's container/ folder." >&2
        echo "Keep that out of .gitignore or .gcloudignore, or set _GEN_ENSEMBLE." >&2
        exit 1
      fi
      extras="[gcp]"
      if [[ $from == *://* ]]; then wanted="gen-ensemble$extras @ $from"; else wanted=$(realpath "$from")$extras; fi
      python3 -m venv .cloudbuild/venv
      .cloudbuild/venv/bin/pip install --quiet "$wanted"

  - id: build
    name: python:3.11
    script: |
      #!/usr/bin/env bash
      .cloudbuild/venv/bin/gen-ensemble build ./spec.yaml --out .cloudbuild/out

  - id: verify
    name: python:3.11
    script: |
      #!/usr/bin/env bash
      set -euo pipefail
      .cloudbuild/venv/bin/gen-ensemble check .cloudbuild/out/model_repository
      .cloudbuild/venv/bin/gen-ensemble verify .cloudbuild/out/model_repository --spec ./spec.yaml

  - id: image
    name: gcr.io/cloud-builders/docker
    script: |
      #!/usr/bin/env bash
      docker build --file .cloudbuild/out/Dockerfile.triton --tag "$IMAGE" .cloudbuild/out

  - id: smoke-test
    name: gcr.io/cloud-builders/docker
    script: |
      #!/usr/bin/env bash
      set -euo pipefail
      model=deepfm_ens
      server=$(docker run --detach --shm-size=1g "$IMAGE" --model-control-mode=explicit "--load-model=$model")
      trap 'docker logs --tail 50 "$server"; docker rm --force "$server"' EXIT
      for _ in $(seq 600); do
        docker exec "$server" curl -fs http://127.0.0.1:8000/v2/health/ready && break
        [[ $(docker inspect --format '{{.State.Running}}' "$server") == true ]] || exit 1
        sleep 1
      done
      # Triton refuses inputs that a model does not take, and a step may take fewer than the ensemble.
      pick='import json, sys, urllib.request
      config = json.load(urllib.request.urlopen(sys.argv[1] + "/config"))
      taken = {tensor["name"] for tensor in config["input"]}
      with open(sys.argv[2], "rb") as file:
          print(json.dumps({"inputs": [one for one in json.load(file)["inputs"] if one["name"] in taken]}))'
      url=http://127.0.0.1:8000/v2/models/$model
      docker exec "$server" python3 -c "$pick" "$url" /models/request.json |
        docker exec --interactive "$server" curl -fsS --data-binary @- "$url/infer"

  - id: registry
    name: gcr.io/cloud-builders/gcloud
    script: |
      #!/usr/bin/env bash
      where=("$ARTIFACT_REPOSITORY" "--project=$PROJECT" "--location=$REGION")
      gcloud artifacts repositories describe "${where[@]}" ||
        gcloud artifacts repositories create "${where[@]}" --repository-format=docker

  # A top-level `images` list would push only after the deploy step.
  - id: push
    name: gcr.io/cloud-builders/docker
    script: |
      #!/usr/bin/env bash
      docker push "$IMAGE"

  - id: deploy
    name: python:3.11
    script: |
      #!/usr/bin/env bash
      set -euo pipefail
      [[ $DEPLOY == true ]] || exit 0
      read -ra flags <<<"$DEPLOY_FLAGS"
      .cloudbuild/venv/bin/gen-ensemble deploy vertex .cloudbuild/out/model_repository --project "$PROJECT" \
        --region "$REGION" --image "$IMAGE" --bucket "${BUCKET:?set _BUCKET to gs://BUCKET/PREFIX}" "${flags[@]}"
