# A list in GitHub's shape: the reply is the list, and the Link header leads on.
# Newest first, because an issue that is edited in mid-walk then hides no other.
stream: github-issues
url: https://api.github.com/repos/octocat/Hello-World/issues
query: {state: all, sort: updated, direction: desc}
headers: {Accept: application/vnd.github+json}
auth: {type: bearer, token: "${GITHUB_TOKEN}"}
paging: {style: link_header, size: 100, sizeParam: per_page}
incremental: {field: updated_at, param: since, order: newest_first, start: 2024-01-01}
interval: 5m
key: number
fields:
  number: number
  title: title
  state: state
  author: user.login
  labels: labels[*].name
  updated_at: updated_at
