from django.urls import path, re_path

from controlplane.dashboard.views import (
    account,
    cluster,
    job,
    job_actions,
    job_list,
    logs,
    node,
    overview,
    preemptions,
    queues,
    submit,
    usage,
)

NODE = r"(?P<name>[A-Za-z0-9._-]+)"

urlpatterns = [
    path("", overview.overview, name="overview"),
    path("goodput/", overview.goodput, name="overview-goodput"),
    path("jobs/", job_list.job_list, name="jobs"),
    path("jobs/cancel/", job_list.cancel_selected, name="cancel-selected"),
    path("jobs/<int:job_id>/", job.overview, name="job"),
    path("jobs/<int:job_id>/why/", job.forecast, {"template": "dashboard/job/why.html"}, name="job-why"),
    path(
        "jobs/<int:job_id>/start/", job.forecast, {"template": "dashboard/job/start.html"}, name="job-start"
    ),
    path("jobs/<int:job_id>/variables/", job.variables, name="job-variables"),
    path("jobs/<int:job_id>/outputs/", job.outputs, name="job-outputs"),
    path("jobs/<int:job_id>/events/", job.events, name="job-events"),
    path("jobs/<int:job_id>/spec/", job.spec, name="job-spec"),
    path("jobs/<int:job_id>/logs/", logs.logs, name="job-logs"),
    path("jobs/<int:job_id>/logs/<int:replica_id>/", logs.more, name="job-log-lines"),
    path("jobs/<int:job_id>/<slug:action>/", job_actions.act, name="job-action"),
    path("submit/", submit.editor, name="submit"),
    path("submit/check/", submit.check, name="submit-check"),
    path("waiting/", queues.line, name="line"),
    path("queues/", queues.queues, name="queues"),
    path("nodes/", cluster.cluster, name="cluster"),
    re_path(rf"^nodes/{NODE}/$", node.node, name="node"),
    re_path(rf"^nodes/{NODE}/(?P<action>[a-z-]+)/$", node.act, name="node-action"),
    path("join/", cluster.join, name="join"),
    path("preemptions/", preemptions.preemptions, name="preemptions"),
    path("usage/", usage.usage, name="usage"),
    path("usage.csv", usage.export, name="usage-export"),
    path("account/", account.account, name="account"),
    path("account/password/", account.set_password, name="set-password"),
    path("account/tokens/", account.new_token, name="new-token"),
    path("account/tokens/<int:token_id>/revoke/", account.revoke, name="revoke-token"),
]
