import datetime
import django.core.validators
import django.db.models.deletion
import django.utils.timezone
import jobs.models.job
import jobs.models.queue
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):

    initial = True

    dependencies = [
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name='Job',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('name', models.CharField(max_length=200)),
                ('spec_json', models.TextField(help_text='Text, because jsonb would reorder `env`, whose order matters.')),
                ('priority', models.IntegerField(default=0)),
                ('checkpoints', models.BooleanField(default=False)),
                ('resizes_in_place', models.BooleanField(default=False)),
                ('time_limit', models.FloatField(help_text="Seconds: the spec's, else its queue's.", null=True)),
                ('key', models.CharField(default=jobs.models.job.new_key, editable=False, max_length=32)),
                ('idempotency_key', models.CharField(blank=True, max_length=255)),
                ('state', models.CharField(choices=[('queued', 'Queued'), ('starting', 'Starting'), ('running', 'Running'), ('stopping', 'Stopping'), ('suspended', 'Suspended'), ('succeeded', 'Succeeded'), ('failed', 'Failed'), ('cancelled', 'Cancelled')], default='queued', max_length=16)),
                ('goal', models.CharField(choices=[('run', 'Run'), ('suspend', 'Suspend'), ('cancel', 'Cancel')], default='run', max_length=16)),
                ('reason', models.TextField(blank=True, help_text='Why it waits, or why it ended.')),
                ('exit_code', models.PositiveSmallIntegerField(help_text='Of its first failure, once it has failed.', null=True)),
                ('submitted_at', models.DateTimeField(default=django.utils.timezone.now)),
                ('queued_at', models.DateTimeField(default=django.utils.timezone.now, help_text='When it last joined the line.')),
                ('not_before', models.DateTimeField(help_text='The end of its back-off.', null=True)),
                ('started_at', models.DateTimeField(null=True)),
                ('ended_at', models.DateTimeField(null=True)),
                ('attempt_count', models.PositiveIntegerField(default=0)),
                ('failures', models.PositiveIntegerField(default=0, help_text='Attempts charged to `retries`.')),
                ('run_seconds', models.FloatField(default=0, help_text='Running time of the attempts that have ended.')),
                ('checkpoint_step', models.BigIntegerField(null=True)),
                ('save_seconds', models.FloatField(default=0, help_text='The longest that it has needed to save and exit.')),
                ('pool', models.CharField(blank=True, help_text='Where it must resume.', max_length=128)),
                ('store', models.CharField(blank=True, help_text='The store that holds its checkpoints.', max_length=32)),
                ('placed_at', models.DateTimeField(null=True)),
                ('gpu_seconds', models.FloatField(default=0)),
                ('restart_cost', models.FloatField(null=True)),
                ('speeds', models.JSONField(default=dict, help_text='By size: as declared, else as measured.')),
                ('missed_save', models.BooleanField(default=False)),
                ('target', models.PositiveIntegerField(null=True)),
                ('yielded_at', models.DateTimeField(help_text='When it gave way to `beneficiary`.', null=True)),
                ('beneficiary', models.ForeignKey(null=True, on_delete=django.db.models.deletion.SET_NULL, related_name='+', to='jobs.job')),
                ('owner', models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='jobs', to=settings.AUTH_USER_MODEL)),
            ],
        ),
        migrations.CreateModel(
            name='Event',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('at', models.DateTimeField(default=django.utils.timezone.now)),
                ('kind', models.CharField(max_length=40)),
                ('message', models.TextField()),
                ('actor', models.CharField(max_length=200)),
                ('node', models.CharField(blank=True, db_index=True, max_length=128)),
                ('user', models.ForeignKey(null=True, on_delete=django.db.models.deletion.SET_NULL, related_name='+', to=settings.AUTH_USER_MODEL)),
                ('job', models.ForeignKey(null=True, on_delete=django.db.models.deletion.CASCADE, related_name='events', to='jobs.job')),
            ],
            options={
                'ordering': ['id'],
            },
        ),
        migrations.CreateModel(
            name='Attempt',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('number', models.PositiveIntegerField()),
                ('state', models.CharField(choices=[('starting', 'Starting'), ('running', 'Running'), ('stopping', 'Stopping'), ('ended', 'Ended')], default='starting', max_length=16)),
                ('token', models.CharField(default=jobs.models.job.new_key, editable=False, max_length=32)),
                ('cluster_spec', models.JSONField(null=True)),
                ('agreement', models.CharField(blank=True, max_length=300)),
                ('deadline', models.DateTimeField(db_index=True, help_text='Of the barrier, then of the time limit.', null=True)),
                ('stop_cause', models.CharField(blank=True, choices=[('succeeded', 'Succeeded'), ('failed', 'Failed'), ('preempted', 'Preempted'), ('resized', 'Resized'), ('node_lost', 'Node Lost'), ('hung', 'Hung'), ('start_failed', 'Start Failed'), ('timed_out', 'Timed Out'), ('cancelled', 'Cancelled')], max_length=16)),
                ('grace', models.FloatField(help_text='Seconds from the signal to SIGKILL.', null=True)),
                ('outcome', models.CharField(choices=[('succeeded', 'Succeeded'), ('failed', 'Failed'), ('preempted', 'Preempted'), ('resized', 'Resized'), ('node_lost', 'Node Lost'), ('hung', 'Hung'), ('start_failed', 'Start Failed'), ('timed_out', 'Timed Out'), ('cancelled', 'Cancelled')], max_length=16, null=True)),
                ('reason', models.TextField(blank=True)),
                ('setback', models.CharField(blank=True, choices=[('failure', 'Failure'), ('start', 'Start'), ('hang', 'Hang'), ('restart', 'Restart'), ('node', 'Node')], max_length=16)),
                ('progressed', models.BooleanField(default=False, help_text='It left work that the next attempt builds on.')),
                ('winding_down', models.BooleanField(default=False, help_text='Part of it has finished, so it is not resized.')),
                ('dropouts', models.PositiveIntegerField(default=0, help_text='Workers whose failure it has outlived.')),
                ('step_seconds', models.FloatField(null=True)),
                ('first_step_at', models.DateTimeField(null=True)),
                ('sampled_at', models.DateTimeField(null=True)),
                ('step', models.BigIntegerField(null=True)),
                ('resumed_step', models.BigIntegerField(null=True)),
                ('checkpoint_step', models.BigIntegerField(help_text='The last step that this attempt saved.', null=True)),
                ('created_at', models.DateTimeField(default=django.utils.timezone.now)),
                ('released_at', models.DateTimeField(null=True)),
                ('stopping_at', models.DateTimeField(null=True)),
                ('ended_at', models.DateTimeField(null=True)),
                ('job', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='attempts', to='jobs.job')),
            ],
            options={
                'ordering': ['job_id', 'number'],
            },
        ),
        migrations.CreateModel(
            name='Queue',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('name', models.SlugField(max_length=63, unique=True)),
                ('quota', models.PositiveIntegerField(default=0, help_text='GPUs guaranteed: it takes them back from borrowers.')),
                ('borrow_limit', models.PositiveIntegerField(blank=True, help_text='GPUs that it may hold beyond its quota. Empty: no limit.', null=True)),
                ('weight', models.FloatField(default=1, help_text='Its part of the GPUs that are lent, relative to other queues.', validators=[django.core.validators.MinValueValidator(0), django.core.validators.MaxValueValidator(1000000000)])),
                ('user_limit', models.PositiveIntegerField(blank=True, help_text='GPUs that one user may hold in it. Empty: no limit.', null=True)),
                ('max_priority', models.IntegerField(blank=True, help_text='Empty: any.', null=True)),
                ('cpu_per_gpu', models.CharField(blank=True, help_text='For replicas that ask for no CPU, such as 8.', max_length=32, validators=[jobs.models.queue.validate_cpu])),
                ('memory_per_gpu', models.CharField(blank=True, help_text='For replicas that ask for no memory, such as 64Gi.', max_length=32, validators=[jobs.models.queue.validate_memory])),
                ('default_time_limit', models.DurationField(blank=True, null=True, validators=[django.core.validators.MinValueValidator(datetime.timedelta(seconds=1)), django.core.validators.MaxValueValidator(datetime.timedelta(days=3650))])),
                ('max_time_limit', models.DurationField(blank=True, null=True, validators=[django.core.validators.MinValueValidator(datetime.timedelta(seconds=1)), django.core.validators.MaxValueValidator(datetime.timedelta(days=3650))])),
                ('max_grace', models.DurationField(default=datetime.timedelta(seconds=3600), help_text='The longest that a job may take to save once told to stop.', validators=[django.core.validators.MinValueValidator(datetime.timedelta(seconds=1)), django.core.validators.MaxValueValidator(datetime.timedelta(days=3650))])),
                ('members', models.ManyToManyField(blank=True, help_text="Members may submit here and see each other's jobs; admins always may. A job runs as its agent's Unix account, so add only people you would trust with that.", related_name='queues', to=settings.AUTH_USER_MODEL)),
            ],
            options={
                'ordering': ['name'],
            },
        ),
        migrations.AddField(
            model_name='job',
            name='queue',
            field=models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='jobs', to='jobs.queue'),
        ),
        migrations.CreateModel(
            name='Replica',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('role', models.CharField(max_length=32)),
                ('index', models.PositiveIntegerField()),
                ('rank', models.PositiveIntegerField()),
                ('key', models.CharField(default=jobs.models.job.new_key, help_text='Its name in the agent protocol.', max_length=32, unique=True)),
                ('node_name', models.CharField(max_length=128)),
                ('device_uuids', models.JSONField(default=list)),
                ('state', models.CharField(choices=[('pending', 'Pending'), ('registered', 'Registered'), ('running', 'Running'), ('stopping', 'Stopping'), ('exited', 'Exited'), ('unstarted', 'Unstarted'), ('lost', 'Lost')], default='pending', max_length=16)),
                ('retired', models.BooleanField(default=False, help_text='It has left the gang, which runs on without it.')),
                ('observation_json', models.JSONField(help_text='What its agent last said of it.', null=True)),
                ('address', models.CharField(blank=True, max_length=255)),
                ('port', models.PositiveIntegerField(null=True)),
                ('side_port', models.PositiveIntegerField(null=True)),
                ('checkpoint_dir', models.TextField(blank=True)),
                ('output_dir', models.TextField(blank=True)),
                ('exit_code', models.PositiveSmallIntegerField(help_text='128 + N after signal N.', null=True)),
                ('signal', models.CharField(blank=True, max_length=255)),
                ('signalled', models.BooleanField(default=False, help_text='It had been told to stop.')),
                ('killed', models.BooleanField(default=False, help_text='It outlasted its grace.')),
                ('out_of_memory', models.BooleanField(default=False)),
                ('error', models.TextField(blank=True, help_text='Why it never started, or how it was lost.')),
                ('last_lines', models.TextField(blank=True)),
                ('created_at', models.DateTimeField(default=django.utils.timezone.now)),
                ('started_at', models.DateTimeField(null=True)),
                ('active_at', models.DateTimeField(help_text='Its last step, or the start of its silence.', null=True)),
                ('stopping_at', models.DateTimeField(null=True)),
                ('noticed_at', models.DateTimeField(null=True)),
                ('saved_at', models.DateTimeField(null=True)),
                ('ended_at', models.DateTimeField(null=True)),
                ('attempt', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='replicas', to='jobs.attempt')),
            ],
            options={
                'ordering': ['attempt_id', 'rank', 'id'],
            },
        ),
        migrations.AddField(
            model_name='attempt',
            name='first_failure',
            field=models.ForeignKey(null=True, on_delete=django.db.models.deletion.SET_NULL, related_name='+', to='jobs.replica'),
        ),
        migrations.CreateModel(
            name='Role',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('name', models.CharField(max_length=32)),
                ('min', models.PositiveIntegerField()),
                ('max', models.PositiveIntegerField()),
                ('count', models.PositiveIntegerField(help_text='The size to start at.')),
                ('pinned', models.BooleanField(default=False, help_text="Held at `count` by a user's `scale`.")),
                ('gpu_milli', models.BigIntegerField()),
                ('cpu_milli', models.BigIntegerField()),
                ('memory', models.BigIntegerField()),
                ('gpu_memory', models.BigIntegerField(default=0)),
                ('sizes', models.JSONField(help_text='The only sizes that work, if not all do.', null=True)),
                ('constraints', models.JSONField(help_text='GPU models, node labels and tolerations, if any.', null=True)),
                ('job', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='roles', to='jobs.job')),
            ],
            options={
                'ordering': ['id'],
            },
        ),
        migrations.AddIndex(
            model_name='job',
            index=models.Index(fields=['state', '-id'], name='job_by_state'),
        ),
        migrations.AddConstraint(
            model_name='job',
            constraint=models.UniqueConstraint(condition=models.Q(('idempotency_key', ''), _negated=True), fields=('owner', 'idempotency_key'), name='job_submitted_once'),
        ),
        migrations.AddConstraint(
            model_name='attempt',
            constraint=models.UniqueConstraint(fields=('job', 'number'), name='attempt_numbered_once'),
        ),
        migrations.AddConstraint(
            model_name='attempt',
            constraint=models.UniqueConstraint(condition=models.Q(('ended_at', None)), fields=('job',), name='one_live_attempt'),
        ),
        migrations.AddConstraint(
            model_name='role',
            constraint=models.UniqueConstraint(fields=('job', 'name'), name='role_named_once'),
        ),
    ]
