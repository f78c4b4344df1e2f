import django.core.validators
import django.db.models.deletion
import django.utils.timezone
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):

    initial = True

    dependencies = [
        ('jobs', '0001_initial'),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name='Agent',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('key', models.CharField(max_length=32, unique=True)),
                ('token_name', models.CharField(help_text='A new token of the same name takes over its nodes.', max_length=100)),
                ('version', models.CharField(blank=True, max_length=255)),
                ('heard_at', models.DateTimeField(db_index=True, default=django.utils.timezone.now)),
                ('run', models.CharField(blank=True, max_length=32)),
                ('sequence', models.BigIntegerField(default=0)),
                ('pool', models.CharField(blank=True, max_length=128)),
                ('store', models.CharField(blank=True, max_length=32)),
                ('store_path', models.TextField(blank=True)),
                ('inventory_digest', models.CharField(blank=True, max_length=64)),
            ],
        ),
        migrations.CreateModel(
            name='Control',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('cycle_holder', models.CharField(blank=True, max_length=32)),
                ('cycle_leased_until', models.DateTimeField(null=True)),
                ('cycle_again', models.BooleanField(default=False)),
                ('cycle_due_at', models.DateTimeField(help_text='When time alone may next change the plan.', null=True)),
                ('line', models.JSONField(default=list, help_text='The jobs that the last cycle left waiting, in its order.')),
                ('ticked_at', models.DateTimeField(help_text='Moved on every few seconds while Celery works.', null=True)),
                ('listening_since', models.DateTimeField(null=True)),
                ('listening_until', models.DateTimeField(null=True)),
            ],
        ),
        migrations.CreateModel(
            name='ClusterSample',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('at', models.DateTimeField(db_index=True)),
                ('used', models.FloatField()),
                ('idle', models.FloatField()),
                ('down', models.FloatField(help_text='On a node that is not ready, or free but closed to new work.')),
                ('waiting', models.PositiveIntegerField(help_text='Jobs.')),
                ('lasting', models.BooleanField(default=False, help_text='One of the few that are kept for months.')),
            ],
            options={
                'ordering': ['at'],
                'indexes': [models.Index(fields=['lasting', 'at'], name='sample_by_kind')],
            },
        ),
        migrations.CreateModel(
            name='Node',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('name', models.CharField(max_length=128, unique=True)),
                ('address', models.CharField(max_length=255)),
                ('pool', models.CharField(max_length=128)),
                ('store', models.CharField(max_length=32)),
                ('store_path', models.TextField()),
                ('capabilities', models.JSONField(default=list)),
                ('labels', models.JSONField(default=dict)),
                ('taints', models.JSONField(default=list)),
                ('rack', models.CharField(blank=True, max_length=255)),
                ('cpu_milli', models.BigIntegerField()),
                ('memory', models.BigIntegerField()),
                ('info_digest', models.CharField(blank=True, help_text='Of all the above, and its devices.', max_length=64)),
                ('cordon', models.CharField(blank=True, max_length=255)),
                ('foreign_gpus', models.PositiveIntegerField(default=0)),
                ('foreign_cpu_milli', models.BigIntegerField(default=0)),
                ('foreign_memory', models.BigIntegerField(default=0)),
                ('state', models.CharField(choices=[('ready', 'Ready'), ('unreachable', 'Unreachable'), ('lost', 'Lost'), ('retired', 'Retired')], db_index=True, default='ready', max_length=16)),
                ('drain_reason', models.TextField(blank=True)),
                ('cordon_reason', models.TextField(blank=True)),
                ('maintenance_reason', models.TextField(blank=True)),
                ('quarantine_evidence', models.TextField(blank=True)),
                ('leave_cause', models.CharField(blank=True, choices=[('platform', 'platform'), ('shutdown', 'shutdown')], max_length=16)),
                ('leave_detail', models.TextField(blank=True)),
                ('agent', models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='nodes', to='scheduler.agent')),
            ],
            options={
                'ordering': ['name'],
            },
        ),
        migrations.CreateModel(
            name='Maintenance',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('starts_at', models.DateTimeField()),
                ('ends_at', models.DateTimeField()),
                ('reason', models.TextField(blank=True)),
                ('nodes', models.ManyToManyField(blank=True, help_text='Empty: every node.', related_name='+', to='scheduler.node')),
            ],
            options={
                'ordering': ['starts_at', 'id'],
            },
        ),
        migrations.CreateModel(
            name='Device',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('uuid', models.CharField(db_index=True, max_length=255)),
                ('index', models.PositiveIntegerField()),
                ('model', models.CharField(max_length=255)),
                ('memory', models.BigIntegerField()),
                ('simulated', models.BooleanField(default=False)),
                ('present', models.BooleanField(default=True, help_text='Its agent still finds it.')),
                ('disabled', models.BooleanField(default=False, help_text='An admin has kept new work off it.')),
                ('withheld', models.TextField(blank=True, help_text='Why its agent keeps new work off it.')),
                ('utilisation', models.PositiveSmallIntegerField(help_text='Percent, from NVML.', null=True)),
                ('memory_used', models.BigIntegerField(null=True)),
                ('idle_since', models.DateTimeField(null=True)),
                ('node', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='devices', to='scheduler.node')),
            ],
            options={
                'ordering': ['node_id', 'index'],
            },
        ),
        migrations.CreateModel(
            name='Blame',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('reason', models.TextField()),
                ('evidence', models.CharField(choices=[('suspected', 'Suspected'), ('compared', 'Compared'), ('symptom', 'Symptom')], max_length=16)),
                ('at', models.DateTimeField()),
                ('job', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='blames', to='jobs.job')),
                ('node', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='blames', to='scheduler.node')),
            ],
        ),
        migrations.CreateModel(
            name='Placement',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('gpu_milli', models.BigIntegerField()),
                ('cpu_milli', models.BigIntegerField()),
                ('memory', models.BigIntegerField()),
                ('gpu_memory', models.BigIntegerField(default=0)),
                ('held', models.BooleanField(default=True)),
                ('node', models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='placements', to='scheduler.node')),
                ('replica', models.OneToOneField(on_delete=django.db.models.deletion.CASCADE, related_name='placement', to='jobs.replica')),
            ],
        ),
        migrations.CreateModel(
            name='DeviceShare',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('milli', models.PositiveIntegerField()),
                ('held', models.BooleanField(default=True)),
                ('device', models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='shares', to='scheduler.device')),
                ('placement', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='shares', to='scheduler.placement')),
            ],
        ),
        migrations.CreateModel(
            name='Preemption',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('cause', models.CharField(choices=[('preempt', 'Preempt'), ('suspend', 'Suspend'), ('scale', 'Scale'), ('time_limit', 'Time Limit'), ('drain', 'Drain'), ('maintenance', 'Maintenance'), ('platform', 'Platform'), ('shutdown', 'Shutdown'), ('notice', 'Notice'), ('eviction', 'Eviction'), ('priority', 'Priority'), ('reclaim', 'Reclaim'), ('fairness', 'Fairness'), ('resize', 'Resize')], max_length=16)),
                ('reason', models.TextField()),
                ('actor', models.CharField(max_length=200)),
                ('in_place', models.BooleanField(default=False, help_text='Only some workers stopped; the attempt ran on.')),
                ('noticed_at', models.DateTimeField()),
                ('deadline', models.DateTimeField(null=True)),
                ('saved_at', models.DateTimeField(null=True)),
                ('exited_at', models.DateTimeField(null=True)),
                ('saved_step', models.BigIntegerField(null=True)),
                ('killed', models.BooleanField(default=False, help_text='A replica outlasted the grace.')),
                ('lost_steps', models.BigIntegerField(help_text='Unknown for a job that reports no steps.', null=True)),
                ('lost_seconds', models.FloatField(null=True)),
                ('attempt', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='preemptions', to='jobs.attempt')),
                ('beneficiary', models.ForeignKey(null=True, on_delete=django.db.models.deletion.SET_NULL, related_name='+', to='jobs.job')),
            ],
            options={
                'ordering': ['-id'],
            },
        ),
        migrations.CreateModel(
            name='Resource',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('uid', models.CharField(max_length=128)),
                ('api_version', models.CharField(max_length=255)),
                ('kind', models.CharField(max_length=255)),
                ('namespace', models.CharField(max_length=255)),
                ('name', models.CharField(max_length=255)),
                ('suspend', models.BooleanField(help_text='As last seen. Only a change is acted on.')),
                ('agent', models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='resources', to='scheduler.agent')),
                ('job', models.OneToOneField(on_delete=django.db.models.deletion.CASCADE, related_name='resource', to='jobs.job')),
            ],
        ),
        migrations.CreateModel(
            name='StepSample',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('at', models.DateTimeField()),
                ('step', models.BigIntegerField()),
                ('attempt', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='step_samples', to='jobs.attempt')),
            ],
            options={
                'ordering': ['id'],
            },
        ),
        migrations.CreateModel(
            name='Usage',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('node', models.CharField(max_length=128)),
                ('ended_at', models.DateTimeField(db_index=True)),
                ('startup', models.FloatField(default=0)),
                ('training', models.FloatField(default=0)),
                ('saving', models.FloatField(default=0)),
                ('redone', models.FloatField(default=0)),
                ('hung', models.FloatField(default=0)),
                ('unknown', models.FloatField(default=0)),
                ('attempt', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='usage', to='jobs.attempt')),
                ('job', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='usage', to='jobs.job')),
                ('queue', models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='+', to='jobs.queue')),
                ('user', models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='+', to=settings.AUTH_USER_MODEL)),
            ],
            options={
                'verbose_name_plural': 'usage',
            },
        ),
        migrations.CreateModel(
            name='Namespace',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('token_name', models.CharField(help_text="The name of the token of the cluster's agent.", max_length=100)),
                ('name', models.CharField(max_length=63, validators=[django.core.validators.RegexValidator('\\A[a-z0-9-]+\\Z', 'Use lower-case letters, digits and dashes.')])),
                ('owner', models.ForeignKey(help_text='Whoever may create jobs in the namespace submits them as this user.', on_delete=django.db.models.deletion.PROTECT, related_name='+', to=settings.AUTH_USER_MODEL)),
                ('queue', models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='+', to='jobs.queue')),
            ],
            options={
                'ordering': ['token_name', 'name'],
                'constraints': [models.UniqueConstraint(fields=('token_name', 'name'), name='namespace_mapped_once')],
            },
        ),
        migrations.AddConstraint(
            model_name='device',
            constraint=models.UniqueConstraint(fields=('node', 'uuid'), name='device_listed_once'),
        ),
        migrations.AddConstraint(
            model_name='blame',
            constraint=models.UniqueConstraint(fields=('node', 'job'), name='one_blame_per_job'),
        ),
        migrations.AddIndex(
            model_name='placement',
            index=models.Index(condition=models.Q(('held', True)), fields=['node'], name='held_placements'),
        ),
        migrations.AddIndex(
            model_name='deviceshare',
            index=models.Index(condition=models.Q(('held', True)), fields=['device'], name='held_shares'),
        ),
        migrations.AddConstraint(
            model_name='deviceshare',
            constraint=models.UniqueConstraint(condition=models.Q(('held', True), ('milli', 1000)), fields=('device',), name='gpu_held_once'),
        ),
        migrations.AddConstraint(
            model_name='resource',
            constraint=models.UniqueConstraint(fields=('agent', 'uid'), name='resource_submitted_once'),
        ),
        migrations.AddIndex(
            model_name='usage',
            index=models.Index(fields=['user', 'ended_at', 'startup', 'training', 'saving', 'redone', 'hung', 'unknown'], name='usage_by_user'),
        ),
        migrations.AddIndex(
            model_name='usage',
            index=models.Index(fields=['queue', 'ended_at', 'startup', 'training', 'saving', 'redone', 'hung', 'unknown'], name='usage_by_queue'),
        ),
        migrations.AddIndex(
            model_name='usage',
            index=models.Index(fields=['node', 'ended_at', 'startup', 'training', 'saving', 'redone', 'hung', 'unknown'], name='usage_by_node'),
        ),
    ]
